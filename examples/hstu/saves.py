"""Writes a run to a file, and reads it back."""

import os
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from hstu.config import ModelConfig, TrainConfig
from hstu.data import Data
from hstu.errors import InputError
from hstu.train import Job

FORMAT, VERSION = "fusegrad-hstu", 1


def write_save(path: Path, job: Job, data: Data) -> None:
    """Whenever the process dies, `path` holds either the previous save or this one."""
    contents = {
        "format": FORMAT,
        "version": VERSION,
        "config": asdict(job.config),
        "data": {"file": data.file and str(data.file.resolve()), "digest": data.digest},
        "user_ids": data.user_ids,
        "item_ids": data.item_ids,
        **_on_cpu(job.state_dict()),
    }
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, RuntimeError) as error:
        # PyTorch follows a failed write with an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise InputError(f"--save {path}: {cause.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def _on_cpu(value: Any) -> Any:
    """So that a machine without a GPU can load the file."""
    if isinstance(value, dict):
        return {key: _on_cpu(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_on_cpu(each) for each in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Save:
    path: Path
    config: TrainConfig
    ratings: Path | None
    digest: str
    ids: tuple[list[str], list[str]]  # of the users and of the items
    job_state: dict[str, Any]

    def restore(self, job: Job, data: Data) -> None:
        if (data.digest, (data.user_ids, data.item_ids)) != (self.digest, self.ids):
            users, items = map(len, self.ids)
            raise InputError(
                f"--resume {self.path}: it was trained on other ratings than these: "
                f"{self.ratings or 'generated ones'}, then with {users:,} users and {items:,} items"
            )
        try:
            job.load_state_dict(self.job_state)
        except torch.OutOfMemoryError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise _incomplete(self.path, error) from None


def read_save(path: Path) -> Save:
    contents = _load(path)
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise InputError(f"--resume {path}: expected a file that --save wrote")
    if contents.get("version") != VERSION:
        raise InputError(
            f"--resume {path}: its format has version {contents.get('version')}, "
            f"and this program reads version {VERSION}"
        )
    try:
        config, data = contents["config"], contents["data"]
        return Save(
            path,
            TrainConfig(**config | {"model": ModelConfig(**config["model"])}),
            data["file"] and Path(data["file"]),
            data["digest"],
            (contents["user_ids"], contents["item_ids"]),
            contents,
        )
    except (KeyError, TypeError) as error:
        raise _incomplete(path, error) from None


def _load(path: Path) -> Any:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"--resume {path}: {error.strerror}") from None
    try:
        with file:
            # torch.load ignores checksums, and leaves a tensor unread if its entry says "folder".
            archive = zipfile.ZipFile(file)
            if archive.testzip() or any(entry.external_attr for entry in archive.infolist()):
                raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, weights_only=True, map_location="cpu")
    except Exception:  # Broken archives and pickles raise errors of every kind.
        raise InputError(
            f"--resume {path}: the file is damaged, or is not one that --save wrote"
        ) from None


def _incomplete(path: Path, error: Exception) -> InputError:
    return InputError(f"--resume {path}: a part of the save is missing or changed ({error})")
