"""Text tables as people save them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from hpcdl.spec.document import read_text

PLAIN = "kind,mass,count\nred fox,1.5,10\nbär,-0.25,NA\nred fox,1234.5,30\n"
FIELDS = {"kind": {"source": "kind"}, "mass": {"source": "mass"}, "count": {"source": "count", "missing": -1}}
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")
FORMS = {
    "plain": PLAIN,
    "semicolons and decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1234", "1.234"),
    "quoted thousands": PLAIN.replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": "\n".join('"' + line.replace(";", '","') + '"' for line in EUROPEAN.splitlines()),
    "tabs": PLAIN.replace(",", "\t"),
    "bars with padding": PLAIN.replace(",", " | "),
    "blanks": PLAIN.replace("red fox", '"red fox"').replace(",", "   "),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "windows": PLAIN.encode("cp1252"),
    "blank rows": "\n" + PLAIN.replace("\n", "\n\n,,\n"),
    "title": "Animals, by weight\nexported 2024-01-01\n\n" + PLAIN,
    "padded title": "Animals;;\nYear;2024;\n;;\n" + EUROPEAN,
    "declared separator": "sep=;\n" + EUROPEAN,
    "comments": "# from a survey\n" + PLAIN.replace("bär", "#wolf,9,9\nbär"),
    "header in a comment": "# " + PLAIN,
    "units": PLAIN.replace("count\n", "count\n,[kg],[1]\n"),
    "repeated header": PLAIN.replace("bär", "kind,mass,count\nbär"),
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "row names": 'kind,mass,count\n"1",red fox,1.5,10\n"2",bär,-0.25,\n"3",red fox,1234.5,30',
    "exponents": PLAIN.replace("1.5", "1.5D0").replace("-0.25", "\u22122.5e-1").replace("NA", "#N/A"),
}


def save(lab, content):
    (lab.folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "t.csv"


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(lab, form):
    ds = open_dataset(lab.convert(save(lab, FORMS[form]), FIELDS))
    assert ds.normalization["kind"] == {"classes": ["bär", "red fox"]}
    values = {name: array.tolist() for name, array in ds[:].items()}
    assert values == {"kind": [1, 0, 1], "mass": [1.5, -0.25, 1234.5], "count": [10, -1, 30]}
    assert ds.dtypes["count"] == np.int64


@pytest.mark.parametrize(
    ("content", "message", "table", "expected"),
    [
        ("a;x\n1;1.234\n2;2.500\n", "line 2 has '1.234'.*decimal mark", {"decimal": ","}, [1234, 2500]),
        ("a;x\n1;1,234\n2;2,500\n", "line 2 has '1,234'.*decimal mark", {"decimal": ","}, [1.234, 2.5]),
        ("a,x\n1,5\n2,n.d.\n3,7\n", "line 3 has 'n.d.'", {"na": ["n.d."]}, [5, -1, 7]),
        ("a,x\n1,low\n2,low\n3,7\n", "line 2 has 'low'", {"na": ["low"]}, [-1, -1, 7]),
        ("a,x\n1,1\n2,2\n3,X\n", "line 4 has 'X'", {"text": ["x"]}, [0, 1, 2]),
        ("a,x\n1,5 kg\n2,6 kg\n", "line 2 has '5 kg'", None, None),
        ("a;x\n1;1.5\n2;2,5\n", "line 3 has '2,5'", None, None),
        ("a,x,b\n1,2,3\n4,5,6\n7,8", "line 4 has 2 cells, and the table 3 columns", None, None),
        ("a,x\n1,2\n3,4\n5,6,7\n", "line 4 has 3 cells", None, None),
        ("a,x\nb,1\nc,2\nTotal,3\n", "line 4 says 'Total'", None, None),
        ('a,x\nb,1\n"c,2\nd,3\n', "quotation mark", None, None),
        ("x,x\n1,2\n", "2 columns have this name", None, None),
        ("x,400\n", "would be empty|no variable", None, None),
    ],
)
def test_doubt_is_an_error_that_an_option_settles(lab, content, message, table, expected):
    with pytest.raises(HpcdlError, match=message):
        lab.values(save(lab, content), "x", missing=-1)
    if table:
        lab.convert("t.csv", {"x": {"source": "x", "missing": -1}}, table=table)
        assert lab.read()["x"].tolist() == expected


def test_a_table_without_rows_changes_no_type(lab):
    save(lab, PLAIN)
    (lab.folder / "u.csv").write_text("kind,mass,count\n")
    assert open_dataset(lab.convert("*.csv", FIELDS)).dtypes == {"kind": "int32", "mass": "float64", "count": "int64"}


def test_odd_names_one_column_and_no_header(lab):
    save(lab, "mass [kg],x[0],T@2m,m/s\n1,2,3,4\n")
    assert [lab.values("t.csv", name)[0] for name in ("mass [kg]", "x[0]", "T@2m", "m/s")] == [1, 2, 3, 4]
    assert lab.values(save(lab, "x\n1,5\n2,25\n"), "x").tolist() == [1.5, 2.25]
    assert lab.values(save(lab, "x\nred fox\nold cat\n"), "x").tolist() == [1, 0]
    assert lab.values(save(lab, "1 2.5 3\n4 5 6\n"), "1").tolist() == [2.5, 5]
    assert lab.values("t.csv", "columns[:, 1:]").tolist() == [[2.5, 3], [5, 6]]
    with pytest.raises(HpcdlError, match="line 1 may be a header or data"):
        lab.values(save(lab, "0,1,2\n4,5,6\n"), "1")
    for header, expected in [(0, [1, 5]), (1, [5])]:
        lab.convert("t.csv", {"x": {"source": "1"}}, table={"header": header})
        assert lab.read()["x"].tolist() == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_long_table_is_read_in_stretches(lab, encoding):
    rows = [f'{row},"é\r\n{row % 3}",{row if row < 19_000 else row + 0.5}' for row in range(20_000)]
    save(lab, "\r\n".join(["n,note,late", *rows]).encode(encoding))
    lab.convert("t.csv", {name: {"source": name} for name in ("n", "note", "late")})
    assert lab.results["shards"] > 3
    assert_array_equal(lab.read()["n"], np.arange(20_000))
    assert_array_equal(lab.read()["note"], np.arange(20_000) % 3)
    assert_array_equal(lab.read()["late"], np.arange(20_000) + 0.5 * (np.arange(20_000) >= 19_000))


def test_a_column_with_an_at_sign_has_a_sample_in_each_row(lab):
    lab.convert(save(lab, "T@2m,y\n1,2\n3,4\n5,6\n"), {"x": {"source": "T@2m"}, "y": {"source": "y"}})
    assert lab.read()["x"].tolist() == [1, 3, 5]


@pytest.mark.parametrize(
    "header", ["sample,400,410,420", ",2021,2020,2019", "id,0.1,0.2,0.3", "id,1,2,5,10,20,50,100,200"]
)
def test_a_header_of_numbers_is_not_taken_for_a_sample(lab, header):
    values = np.array([[5, 1, 7, 2, 8, 3, 9, 4], [2, 9, 4, 6, 1, 8, 3, 7]])[:, : header.count(",")]
    rows = "".join(f"{name},{','.join(map(str, row))}\n" for name, row in zip("ab", values, strict=True))
    assert_array_equal(lab.values(save(lab, rows), "columns[:, 1:]"), values)
    with pytest.raises(HpcdlError, match="line 1 may be a header or data"):
        lab.values(save(lab, f"{header}\n{rows}"), "columns[:, 1:]")
    lab.convert("t.csv", {"x": {"source": "columns[:, 1:]"}}, table={"header": 1})
    assert_array_equal(lab.read()["x"], values)


@pytest.mark.parametrize("content", ["a,x\n1,1.5\n2,-999.00\n3,-9.99e2\n", "a;x\n1;1,5\n2;-999,0\n3;-999\n"])
def test_a_number_in_na_matches_however_it_is_written(lab, content):
    lab.convert(save(lab, content), {"x": {"source": "x", "missing": "nan"}}, table={"na": ["-999"]})
    assert_array_equal(lab.read()["x"], [1.5, np.nan, np.nan])


def test_a_quoted_list_does_not_turn_decimals_into_thousands(lab):
    with pytest.raises(HpcdlError, match=r"line 2 has '1\.234'.*decimal mark"):
        lab.values(save(lab, 'x,ids\n1.234,"1,2"\n2.500,"3,4"\n'), "x")
    lab.convert("t.csv", {"x": {"source": "x"}}, table={"decimal": "."})
    assert lab.read()["x"].tolist() == [1.234, 2.5]


LATE_FORMS = {
    "nothing": ("", []),
    "blank rows": ("\n,,\n", []),
    "comment": ("#c,1,2\n", []),
    "header": ("kind,n,x\n", []),
    "missing": ("a,NA,\n", [("a", -1, -1)]),
    "marker": ("a,-999,-999.0\n", [("a", -1, -1)]),
    "quotes": ('"b, ""c""",1,"2.5"\n', [('b, "c"', 1, 2.5)]),
    "quotes after a blank": (' "a", 1, 2.5\n', [("a", 1, 2.5)]),
    "inches": ('5" pipe,1,2\n', [('5" pipe', 1, 2)]),
    "fortran": ("a,1,1.5D3\na,2,0.25-100\n", [("a", 1, 1500), ("a", 2, 0.25e-100)]),
    "windows": ("bär,1,2\n", [("bär", 1, 2)]),
}


def long_table(lab, monkeypatch, middle, encoding="utf-8"):
    """3,000 plain rows in many stretches, with other lines after line 2,501."""
    monkeypatch.setattr("hpcdl.data.readers.text_scan._FIRST_STRETCH", 500)
    monkeypatch.setattr("hpcdl.data.readers.text_scan._STRETCH", 2000)
    monkeypatch.setattr("hpcdl.data.readers.text_dialect._BYTES", 4096)
    rows = [("a", row, row / 7) for row in range(3000)]
    lines = [f"{kind},{n},{x!r}\n" for kind, n, x in rows]
    save(lab, "".join(["kind,n,x\n", *lines[:2500], middle, *lines[2500:]]).encode(encoding))
    return rows


@pytest.mark.parametrize("form", LATE_FORMS)
def test_what_lies_deep_in_a_long_table_is_read_as_in_a_short_one(lab, monkeypatch, form):
    rows = long_table(lab, monkeypatch, LATE_FORMS[form][0], "cp1252")
    fields = {name: {"source": name, "missing": -1} for name in ("kind", "n", "x")}
    ds = open_dataset(lab.convert("t.csv", fields, table={"na": ["NA", "-999"]}))
    kinds = [ds.normalization["kind"]["classes"][number] for number in ds[:]["kind"]]
    found = list(zip(kinds, ds[:]["n"].tolist(), ds[:]["x"].tolist(), strict=True))
    assert (found, ds.dtypes["n"]) == (rows[:2500] + LATE_FORMS[form][1] + rows[2500:], np.int64)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        ("a,0x10,1\n", "line 2502 has '0x10'"),
        ("\na,1\n", "line 2503 has 2 cells"),
        ("a,n.d.,1\n", "line 2502 has 'n.d.'"),
    ],
)
def test_a_mistake_deep_in_a_long_table_is_told_with_its_line(lab, monkeypatch, middle, message):
    long_table(lab, monkeypatch, middle)
    with pytest.raises(HpcdlError, match=message):
        lab.values("t.csv", "n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "°C", "µm²", "€", "ÄÖÜß", "±×÷§¶", "naïve “x”", "Ångström–Œ"])  # noqa: RUF001
def test_every_promised_encoding_is_told_from_a_single_word(tmp_path, encoding, word):
    for text in (word, f"a,b\n1,{word}\n", "1,2\n" * 5000 + word):
        (tmp_path / "t").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize(("cell", "expected"), [("-", -1), ("0.25-100", 0.25e-100), ("1.2.3", None)])
def test_an_odd_cell_among_many_floats_is_still_seen(lab, cell, expected):
    save(lab, "a,x\n" + "1.5,2.5\n" * 9000 + f",\n1.5,{cell}\n" + "1.5,2.5\n" * 9000 + f"1.5,{cell}\n")
    if expected is None:
        save(lab, "a,x\n" + "1.5,2.5\n" * 9000 + f"1.5,{cell}\n")
        with pytest.raises(HpcdlError, match=r"t\.csv: 'x': line 9002 has '1\.2\.3'"):
            lab.values("t.csv", "x")
    else:
        assert lab.values("t.csv", "x", missing=-1).tolist() == ([2.5] * 9000 + [expected]) * 2
