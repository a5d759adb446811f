"""The example reads MovieLens files as people save them, or says why it cannot."""

import gzip
import os
import sys
from pathlib import Path

import pytest

from hstu import ratings, table
from hstu.errors import InputError
from hstu.ids import find_code
from hstu.ratings import read_ratings

HEADER = "userId,movieId,rating,timestamp\n"
ROWS = [(1, 31, 1260759144), (1, 1029, 1260759179), (7, 31, 851868750)]
DATES = ["2009-12-14 02:52:24", "2009-12-14T03:52:59+01:00", "1996-12-29T14:12:30Z"]


def rows(template, index_from=0):
    return "".join(
        template.format(n=n + index_from, u=u, i=i, t=t, date=DATES[n]) + "\n"
        for n, (u, i, t) in enumerate(ROWS)
    )


BODY = rows("{u},{i},2.5,{t}")
CSV = HEADER + BODY

READABLE = {
    "ratings.csv": CSV,
    "ratings.dat": rows("{u}::{i}::5::{t}"),
    "u.data": rows("{u}\t{i}\t3\t{t}"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "doubled cr": CSV.replace("\n", "\r\r\n"),
    "no last newline": CSV.rstrip(),
    "blank rows": "\n" + CSV.replace("\n", "\n \n,,,\n") + "\x1a",
    "title and comments": "Ratings by user and movie\n# saved today\n" + CSV + "# end\n",
    "quotes": '"userId","movieId","rating","timestamp"\n' + rows('"{u}","{i}","2.5","{t}"'),
    "semicolons": "sep=;\n" + HEADER.replace(",", ";") + rows("{u};{i},0;2,5;{t}"),
    "padded cells": "User ID , Movie ID , Rating , Timestamp\n" + rows(" {u} , {i} , 4 , {t} "),
    "aligned with spaces": rows("  {u}   {i}  4 {t} "),
    "trailing separators": CSV.replace("\n", ",,\n"),
    "reordered": "timestamp,item_id,user_id\n" + rows("{t},{i},{u}"),
    "titles": "title," + HEADER + rows('"Good, Bad\n& ""Ugly""",{u},{i},4,{t}'),
    "pandas index": "," + HEADER + rows("{n},{u},{i},4,{t}"),
    "pandas index, no header": rows("{n},{u},{i},4,{t}"),
    "pandas column numbers": ",0,1,2,3\n" + rows("{n},{u},{i},4,{t}"),
    "R row names": HEADER.replace(",", " ") + rows('"{n}" {u} {i} 4 {t}', index_from=1),
    "no header": BODY,
    "no header, no stars": rows("{u},{i},{t}"),
    "joined files": CSV.replace("\n7,", "\n\ufeff" + HEADER + "7,"),
    "floats": HEADER + rows("{u}.0,{i}.0,4.0,{t}.0"),
    "numpy.savetxt": rows("{u:.18e} {i:.18e} 4.0e+00 {t:.18e}"),
    "numpy.savetxt header": "# user item rating time\n" + rows("{u} {i} 4 {t}"),
    "grouped digits": HEADER + rows('{u},{i},4,"{t:,}"'),
    "milliseconds": HEADER + rows("{u},{i},4,{t}000"),
    "nanoseconds": HEADER + rows("{u},{i},4,{t}000000000"),
    "title with a date": "Ratings,exported,2024-01-05\n" + "time,item,user\n" + rows("{t},{i},{u}"),
    "title above spaces": "Ratings by user and item and time\n" + rows("{u} {i} 4 {t}"),
    "rows commented out": "#9,9,4,851868750\n" + BODY + "#old: 9,9,4,851868750\n#" + "a, " * 99,
    "titles with # and ::": "title," + HEADER + rows('"#1::\n#2",{u},{i},4,{t}'),
    "title first, with #": "title," + HEADER + rows("# Alive,{u},{i},4,{t}"),
    "some trailing separators": CSV.replace("9\n", "9,,,\n"),
    "empty last column": HEADER.replace("\n", ",tag\n") + rows("{u},{i},4,{t},"),
    "index, no header, no stars": rows("{n}|{u}|{i}|{t}"),
    "one id in two spellings": CSV.replace("7,31", "7,031"),
    "no header, first stars missing": BODY.replace("2.5", "NaN", 1),
    "dated title above spaces": "Exported on 2024-01-05\n" + rows("{u} {i} {t}"),
    "fenced": "```csv\n" + CSV + "```\n",
    "many blank lines": CSV + "\n" * 5000,
    "dates": HEADER + rows("{u},{i},4,{date}"),
}

NO_LAYOUT = "expected a header that names userId, movieId and timestamp once each, or a row"
UNREADABLE = {
    "empty": ("\n \n", "found nothing"),
    "no bytes": ("", "found nothing"),
    "header alone": (HEADER, "line 1: expected ratings below this header"),
    "movies.csv": ("movieId,title,genres\n1,Heat,Crime\n", f"line 1: {NO_LAYOUT}"),
    "web page": ("<html>\n<p>Not found</p>\n", f"line 1: {NO_LAYOUT}.*'<html>'"),
    "no timestamp": ("Title\nuserId,movieId,rating\n1,2,3\n", f"line 2: {NO_LAYOUT}"),
    "two user columns": ("userId," + HEADER + "1,1,2,3,4\n", f"line 1: {NO_LAYOUT}"),
    "unknown names": ("film,person,stars,when\n" + BODY, f"line 1: {NO_LAYOUT}"),
    "unknown name, spaces": ("item user stars when\n" + rows("{i} {u} 4 {t}"), "line 1: expected"),
    "no header, reordered": (rows("{u},{t},{i},4"), f"line 1: {NO_LAYOUT}"),
    "no header, no times": (rows("{u},{i},4"), f"line 1: {NO_LAYOUT}"),
    "no header, split stars": (rows("{u},{i},2,5,{t}"), f"line 1: {NO_LAYOUT}"),
    "no header, bad first row": ("1,2,3,x\n" + BODY, f"line 1: {NO_LAYOUT}"),
    "split stars": (HEADER + rows("{u},{i},2,5,{t}"), "line 2: expected 4 columns"),
    "short row": (CSV + "\n7,31\n", "line 6: expected 4 columns; found '7,31'"),
    "short row, time first": ("time,user,item,stars\n851868750,31,4\n", "line 2: expected 4 col"),
    "cut off": (CSV[:-4], "line 4: the file seems cut off.*'851868'"),
    "missing id": (CSV + ",5,4,851868750\n", "line 5: the user is missing"),
    "NaN among numbers": (CSV + "7,NaN,4,851868750\n", "line 5: the item is missing"),
    "spreadsheet error": (CSV + "#N/A,5,4,851868750\n", "line 5: .* found '#N/A'"),
    "ambiguous id": (CSV + "7,1.029,4,851868750\n", "line 5: .* thousands separator"),
    "rounded id": (CSV + "7,9.78031E+12,4,851868750\n", "line 5: the item has lost its last"),
    "id in a code page": ((CSV + "Zoé,5,4,851868750\n").encode("cp1252"), "line 5: .* as UTF-8"),
    "missing time": (CSV + "7,5,4,NaN\n", "line 5: expected the timestamp"),
    "ambiguous date": (HEADER + "7,5,4,01/02/2009\n", "line 2: .* date written as 2009-12-14"),
    "rounded times": (HEADER + rows("{u},{i},4,{t:.2E}"), "line 2: .* lost its last digits"),
    "days": (HEADER + "7,5,4,40161.12\n", "line 2: .* a spreadsheet's days"),
    "open quote": (CSV + '1,"2,3,4\n' + BODY, "line 5: expected every quote to be closed"),
    "two open quotes": (CSV + '1,"2,3,851868750\n' * 2, "line 5: the item spans lines"),
    "gzip": (gzip.compress(CSV.encode()), "binary data; unpack an archive"),
    "zip": (b"PK\x03\x04\0\0", "binary data; .* workbook"),
    "binary": (bytes(64), "found binary data"),
}


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, id_type=int):
    found = read_ratings(path)
    return [
        (id_type(found.user_ids[user]), id_type(found.item_ids[item]), time)
        for user, item, time in zip(found.users, found.items, found.times, strict=True)
    ]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(ratings, "BLOCK_SIZE", 200)
    monkeypatch.setattr(table, "ROWS_IN_CHUNK", 3)


@pytest.mark.parametrize("form", READABLE)
def test_every_form_gives_the_same_ratings(tmp_path, form):
    assert read(save(tmp_path / "saved", READABLE[form])) == ROWS


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("text", [BODY, "title," + HEADER + rows("Léon,{u},{i},4,{t}")])
def test_encodings(tmp_path, encoding, text):
    assert read(save(tmp_path / "saved", text.encode(encoding))) == ROWS


@pytest.mark.parametrize("form", UNREADABLE)
def test_a_bad_file_gets_its_name_and_the_cause(tmp_path, form):
    content, cause = UNREADABLE[form]
    with pytest.raises(InputError, match=f"saved.*{cause}"):
        read(save(tmp_path / "saved", content))


@pytest.mark.usefixtures("small_pieces")
def test_rows_and_line_numbers_hold_across_blocks_and_chunks(tmp_path):
    text = "title," + HEADER + (rows('"a\nb",{u},{i},4,{t}') + "\n" * 7) * 20
    assert read(save(tmp_path / "saved", text)) == ROWS * 20
    for bad_row in ("oops", '"open', "a,,5,4,851868750"):
        with pytest.raises(InputError, match="line 262: "):
            read(save(tmp_path / "saved", text + bad_row))


@pytest.mark.parametrize("header", ["", HEADER])
@pytest.mark.parametrize("separator", [",", ";", "\t", "::", "|", " "])
def test_ids_may_be_any_text(tmp_path, header, separator):
    ids = ["#tag", "Zoë", "null", "007", "7", "7.0", "1.029", "千尋 🐉", "a, b; c", "#12", "9" * 30]
    expected = [(user, item, 851868750) for user in ids for item in ids[:3]]
    expected += [("bob", item, 851868750) for item in ids]
    body = "".join(f'"{u}"@"{i}"@4@{t}\n' for u, i, t in expected) + "# bob@x@4@851868750\n"
    text = (header.replace(",", "@") + body).replace("@", separator)
    assert read(save(tmp_path / "saved", text), str) == expected


@pytest.mark.parametrize(
    ("cells", "ids", "codes"),
    [
        (["10", "9.0", "007", "1e1"], ["007", "9", "10"], [2, 1, 0, 2]),
        (["10", "9", "b", "B"], ["10", "9", "B", "b"], [0, 1, 3, 2]),
    ],
)
def test_codes_follow_the_order_of_the_ids(tmp_path, cells, ids, codes):
    text = HEADER + "".join(f"1,{cell},4,851868750\n" for cell in cells)
    found = read_ratings(save(tmp_path / "saved", text))
    assert (found.item_ids, found.items.tolist()) == (ids, codes)
    assert [find_code(ids, f" {cell}") for cell in cells] == codes
    assert find_code(ids, "8") is find_code(ids, "absent") is None


def test_a_pipe_is_read_like_a_file():
    output, source = os.pipe()
    with open(output, "rb"):
        os.write(source, CSV.encode())
        os.close(source)
        assert read(Path(f"/dev/fd/{output}")) == ROWS


def test_without_pandas_the_message_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match=r"needs pandas.*\[example\]"):
        read(save(tmp_path / "saved", CSV))


def test_a_rare_round_time_in_scientific_notation_is_exact(tmp_path):
    path = save(tmp_path / "saved", HEADER + BODY * 10 + "1e+05,2,3,1.2e+09\n")
    assert read(path)[-1] == (100_000, 2, 1_200_000_000)


@pytest.mark.parametrize("name", ["ratings.csv", "ml-100k/u.data"])
def test_a_folder_stands_for_its_ratings_file(tmp_path, name):
    save(tmp_path / "movies.csv", "movieId,title\n")
    save(tmp_path / name, CSV)
    assert read(tmp_path) == ROWS


def test_a_path_that_names_no_single_file(tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        read(tmp_path / "absent")
    with pytest.raises(InputError, match=r"holds none of ratings\.csv"):
        read(tmp_path)
    save(tmp_path / "ratings.csv", CSV)
    save(tmp_path / "u.data", CSV)
    with pytest.raises(InputError, match=r"several .*ratings\.csv, u\.data"):
        read(tmp_path)
