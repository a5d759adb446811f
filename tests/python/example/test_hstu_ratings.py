"""The example reads MovieLens files as people save them, or says why it cannot."""

import gzip

import pytest

from hstu.errors import InputError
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
    "dates": HEADER + rows("{u},{i},4,{date}"),
}

UNREADABLE = {
    "empty": ("\n \n", "the file is empty"),
    "header alone": (HEADER, "line 1: expected ratings below this header"),
    "movies.csv": ("movieId,title,genres\n1,Heat,Crime\n", "line 1: expected the header"),
    "web page": ("<html>\n<p>Not found</p>\n", "line 1: expected the header .*'<html>'"),
    "no timestamp": ("userId,movieId,rating\n1,2,3\n", "line 1: .* column named 'timestamp'"),
    "two user columns": ("userId," + HEADER + "1,1,2,3,4\n", "line 1: expected one user column"),
    "unknown names": ("film,person,stars,when\n" + BODY, "line 1: expected the header"),
    "no header, reordered": (rows("{u},{t},{i},4"), "line 1: with no header, .* add a header"),
    "no header, no times": (rows("{u},{i},4"), "line 1: with no header"),
    "no header, split stars": (rows("{u},{i},2,5,{t}"), "line 1: with no header"),
    "no header, bad first row": ("x,2,3,851868750\n" + BODY, "line 1: expected"),
    "split stars": (HEADER + rows("{u},{i},2,5,{t}"), "line 2: expected 4 columns, found 5"),
    "short row": (CSV + "\n7,31\n", "line 6: expected 4 columns, found 2"),
    "cut off": (CSV[:-4], "line 4: the timestamp 851868 is too short"),
    "missing id": (CSV + ",5,4,851868750\n", "line 5: expected the user as a whole number"),
    "text id": (CSV + "7,Heat,4,851868750\n", "line 5: expected the item .* found 'Heat'"),
    "spreadsheet error": (CSV + "#N/A,5,4,851868750\n", "line 5: .* found '#N/A'"),
    "ambiguous id": (CSV + "7,1.029,4,851868750\n", "line 5: .* thousands separator"),
    "huge id": (CSV + f"7,{10**30},4,851868750\n", "line 5: .* up to 18 digits"),
    "missing time": (CSV + "7,5,4,NaN\n", "line 5: expected the timestamp"),
    "ambiguous date": (HEADER + "7,5,4,01/02/2009\n", "line 2: .* date written as 2009-12-14"),
    "rounded times": (HEADER + rows("{u},{i},4,{t:.2E}"), "line 2: .* lost its last digits"),
    "open quote": (HEADER + '1,"2,3,4\n' + BODY, "line 2: expected 4 columns, found 2"),
    "open quote, long file": (HEADER + '1,"2,3,4\n' + BODY * 5000, "line 2: .* quote left open"),
    "gzip": (gzip.compress(CSV.encode()), "compressed file; unpack it"),
    "zip": (b"PK\x03\x04\0\0", "zip archive or a workbook"),
    "binary": (bytes(64), "found binary data"),
}


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path):
    ratings = read_ratings(path)
    return [
        (int(ratings.user_ids[user]), int(ratings.item_ids[item]), time)
        for user, item, time in zip(ratings.users, ratings.items, ratings.times, strict=True)
    ]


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


def test_line_numbers_hold_across_read_blocks(tmp_path):
    path = save(tmp_path / "saved", HEADER + BODY * 20_000 + "oops\n")
    with pytest.raises(InputError, match="line 60002: "):
        read(path)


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
