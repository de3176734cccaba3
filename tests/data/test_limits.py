import gzip
import re
import subprocess
import sys
import tracemalloc
import zipfile
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy

import fedjax_rec as fr
from fedjax_rec.data.readers.text import LIMITS

# After the imports, the process may take 1 GB more and 60 s of processor time.
UNDER_A_CAP = """
import resource, sys, psutil, fedjax_rec as fr
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        fr.load(path)
    except fr.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps a process's address space")
@pytest.mark.slow
def test_files_past_the_real_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    bombs = {"rows.gz": (b"1,2\n" * 10**6, 2000), "line.gz": (b"1" * 10**7, 2000)}
    for name, (content, copies) in bombs.items():
        (tmp_path / name).write_bytes(gzip.compress(content) * copies)
    with open(tmp_path / "sparse.csv", "wb") as file:
        file.truncate(LIMITS["bytes when unpacked"] + 1)
    paths = [tmp_path / name for name in (*bombs, "sparse.csv")]
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        f"{path} has more than {most:,} {what}, which is the limit."
        for path, (what, most) in zip(paths, LIMITS.items(), strict=False)
    ], done.stderr


@pytest.mark.parametrize("limit", ["rows", "bytes when unpacked"])
@pytest.mark.parametrize(
    "name", ["r.csv.gz", "r.csv.zip", "r.parquet", "lists.gz", "r.npz", "r.mtx", "r.mat", "r.xlsx"]
)
def test_every_reader_keeps_the_limits(tmp_path, frame, monkeypatch, name, limit):
    path = tmp_path / name
    if name == "lists.gz":
        path.write_bytes(gzip.compress(b"1 " + b" ".join(b"%d" % i for i in range(200))))
    elif name in ("r.npz", "r.mtx", "r.mat"):
        matrix = scipy.sparse.csr_array(np.ones((12, 12)))
        write = {".npz": scipy.sparse.save_npz, ".mtx": partial(scipy.io.mmwrite, symmetry="general")}.get(path.suffix)
        write(path, matrix) if write else scipy.io.savemat(path, {"x": matrix.toarray()}, do_compression=True)
    else:
        {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}.get(path.suffix, frame.to_csv)(path)
    fr.load(path)
    monkeypatch.setitem(LIMITS, "cells" if (name, limit) == ("r.xlsx", "rows") else limit, 100)
    with pytest.raises(fr.InputError, match=f"more than 100 ({limit}|cells)"):
        fr.load(path)


def test_a_huge_id_costs_no_more_than_a_small_one(tmp_path):
    peaks = []
    for last in (4, 4, 4_000_000_000):
        pd.DataFrame({"user": last, "item": [0, 1, 2, 3, last]}).to_csv(tmp_path / "r.csv", index=False)
        tracemalloc.start()
        data = fr.load(tmp_path / "r.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert data.item_ids[-1] == "4000000000" and data.items == 5 and peaks[2] < peaks[1] + 100_000


def test_a_small_workbook_with_one_far_cell_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1"] = book.active["A1048576"] = 1
    book.save(tmp_path / "r.xlsx")
    with pytest.raises(fr.InputError, match="more than 20,000,000 cells"):
        fr.load(tmp_path / "r.xlsx")


def with_sheet(path, rows):
    """A workbook whose sheet has this XML for its rows."""
    book = openpyxl.Workbook()
    book.save(plain := path.with_name("plain.xlsx"))
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            content = source.read(name).decode()
            target.writestr(
                name, re.sub("<sheetData ?/>|<sheetData></sheetData>", f"<sheetData>{rows}</sheetData>", content)
            )
    return path


@pytest.mark.parametrize(
    ("rows", "limit"),
    [
        ('<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>', "1,048,576 rows in a sheet"),
        ("".join(f'<row r="{i}"><c r="XFD{i}"/></row>' for i in range(1, 20_000)), "20,000,000 cells"),
    ],
    ids=["a far row", "empty cells in a far column"],
)
def test_a_sheet_that_is_mostly_gaps_is_refused(tmp_path, rows, limit):
    with pytest.raises(fr.InputError, match=limit):
        fr.load(with_sheet(tmp_path / "r.xlsx", rows))


def test_a_sparse_matrix_is_refused_by_the_size_that_it_states(tmp_path, monkeypatch):
    scipy.sparse.save_npz(tmp_path / "r.npz", scipy.sparse.dia_array((np.ones((1, 5)), [0]), shape=(10**10, 10**10)))
    scipy.io.savemat(tmp_path / "r.mat", {"x": scipy.sparse.csc_array(np.ones((12, 12)))}, do_compression=True)
    monkeypatch.setitem(LIMITS, "rows", 100)
    monkeypatch.setattr(scipy.io, "loadmat", None)
    for name in ("r.npz", "r.mat"):
        with pytest.raises(fr.InputError, match="more than 100 rows"):
            fr.load(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a = " + b"[" * 5000 + b"]" * 5000, "nested more than 20 deep"),
        (b"a" + b".a" * 40_000 + b" = 1", "nested more than 20 deep"),
        (b"a" + b'."a"' * 40_000 + b" = 1", "nested more than 20 deep"),
        (b"rounds = " + b"9" * 10_000, "more than 100 digits"),
        (b"rounds = 0x" + b"f" * 10_000, "more than 100 digits"),
        (b"method = '\xe9'", "as TOML in UTF-8"),
    ],
    ids=range(6),
)
def test_toml_keeps_its_limits(tmp_path, content, message):
    (tmp_path / "keys.toml").write_bytes(content)
    with pytest.raises(fr.InputError, match=message):
        fr.load(config=tmp_path / "keys.toml")
