"""Text files as people save them, and as they break."""

import csv
import gzip
import json
import random

import pytest
import zstandard

from tokenstream import DataError, Error, SettingsError

from .support import captions, clips, in_order, row_ids, save, texts, values, write

CAPTIONS = ["a café, at night", "null", "NA", "007", 'a 12" pizza']
SCORES = [4.5, 3.25, 5.0, 1.5, 2.0]
CLEAN = 'caption,score\n"a café, at night",4.5\nnull,3.25\nNA,5\n007,1.5\n"a 12"" pizza",2\n'
TABS = 'caption\tscore\na café, at night\t4.5\nnull\t3.25\nNA\t5\n007\t1.5\na 12" pizza\t2\n'
SEMICOLONS = TABS.replace("\t", ";").replace(".", ",")
JSON_LINES = "".join(
    json.dumps({"caption": caption, "score": score}) + "\n"
    for caption, score in zip(CAPTIONS, SCORES, strict=True)
)

SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "doubled-cr.csv": CLEAN.replace("\n", "\r\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "utf-16.csv": CLEAN.encode("utf-16"),
    "utf-16-be-unmarked.csv": CLEAN.encode("utf-16-be"),
    "utf-16.csv.gz": gzip.compress(CLEAN.encode("utf-16")),
    "two-members.csv.gz": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "semicolons.csv": SEMICOLONS,
    "separator-line.csv": "sep=;\n" + SEMICOLONS,
    "other-separator-line.csv": '"SEP=:"\r\n' + TABS.replace("\t", ":"),
    "tabs.csv": TABS,
    "header-case.csv": CLEAN.replace("caption,score", " Caption , SCORE"),
    "title-rows.csv": "Clips of March,\nExported today\n\n" + CLEAN,
    "blank-rows.csv": CLEAN.replace("\nNA", "\n\n,\n  \nNA") + "\n\n",
    "no-final-newline.csv": CLEAN.rstrip(),
    "bare-quote.csv": CLEAN.replace('"a 12"" pizza"', 'a 12" pizza'),
    "trailing-commas.csv": CLEAN.replace("\n", ",\n"),
    "joined.csv": CLEAN.replace("NA,", "\ufeffcaption,score\nNA,"),
    "joined-other-case.csv": CLEAN.replace("NA,", " Caption,SCORE\nNA,"),
    "joined-quoted.csv": CLEAN.replace("NA,", '\ufeff"caption","score"\nNA,'),
    "gzip-by-another-name.csv": gzip.compress(CLEAN.encode()),
    "unpacked-by-a-browser.csv.gz": CLEAN,
    "UPPER.CSV": CLEAN,
    "unquoted.tsv": TABS,
    "quoted.tsv": TABS.replace('a 12" pizza', '"a 12"" pizza"'),
    "excel-unicode.tsv": TABS.replace("\n", "\r\n").encode("utf-16"),
    "bom-crlf.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": JSON_LINES.rstrip().encode("utf-16"),
    "key-case.jsonl": JSON_LINES.replace('"score": 5', '"Score": 5').replace('"cap', '"CAP', 1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, name):
    path = save(tmp_path / name, SAVED[name])
    assert texts(path) == CAPTIONS
    assert values(path, "score") == SCORES
    assert row_ids(in_order(path, filter="score > 3.2")) == [0, 1, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n"])
def test_each_line_of_a_text_file_is_a_prompt(tmp_path, encoding, newline):
    prompts = ["caption", *CAPTIONS, '"Stop"', "# 1\u2028猫"]
    assert texts(save(tmp_path / "a.txt", newline.join(prompts).encode(encoding))) == prompts


def test_shards_may_order_and_spell_their_columns_differently(tmp_path):
    save(tmp_path / "a.csv", "caption,score\ncat,1\n")
    save(tmp_path / "b.csv", "Score;extra;CAPTION\n2,5;x;dog\n")
    save(tmp_path / "c.jsonl", '{"score": 3, "caption": "eel"}\n')
    assert texts(tmp_path, filter="score > 2") == ["dog", "eel"]
    assert values(tmp_path, "score") == [1, 2.5, 3]


def test_spaces_after_commas_are_dropped_only_if_the_header_has_them_too(tmp_path):
    rows = '1,"a, b", 4\n2, cat, 5\n'
    assert texts(save(tmp_path / "a.csv", "id, caption, n\n" + rows)) == ["a, b", "cat"]
    assert texts(save(tmp_path / "b.csv", "id,caption,n\n" + rows)) == ["a, b", " cat"]


def test_a_quotation_in_an_unquoted_file_is_kept(tmp_path):
    prompts = ['"Stop" on a sign', '"unclosed', '"all of it"']
    path = save(tmp_path / "a.tsv", "caption\tn\n" + "".join(f"{p}\t1\n" for p in prompts))
    assert texts(path) == prompts


def test_quoted_newlines_across_many_blocks_match_pythons_csv(tmp_path):
    rng = random.Random(0)
    lines = ["\n7,looks like a row,1.5\n", '\n8,"so does this",2\r\n', '"', "word " * 40]
    rows = clips(4000)
    for row in rows:
        row["caption"] += "".join(rng.choices(lines, k=12))
    rows[1000]["caption"] += lines[0] * 60_000
    path = write(tmp_path / "a.csv", rows)
    assert path.stat().st_size > 4 << 20
    assert texts(path, threads=3) == captions(rows)


ROWS = "id,caption\n1,cat\n"
BAD_ROWS = {
    "short.csv": (ROWS + "2\n3,dog\n", "line 3: the row has 1 fields.*cut short"),
    "wide.csv": (ROWS + "2,a, b\n3,dog\n", "line 3: the row has 3 fields.*quote"),
    "unclosed.csv": (ROWS + '2,"open\n3,dog\n', "line 3: a quote is never closed.*quoting=False"),
    "reclosed.csv": (ROWS + '2,"open\n3,"dog"\n', "line 3: a quote is unclosed"),
    "cut.csv": (ROWS + '3,dog\n4,"cut sh', "line 4: .*cut short"),
    "latin.csv": (ROWS.encode() + b"2,caf\xe9\n3,dog\n", "line 3: byte 6 .*set encoding"),
    "latin.txt": (b"cat\ncaf\xe9\ndog\n", "line 2: byte 4 .*set encoding"),
    "cut-utf-16.txt": ("cat\ndog\neel".encode("utf-16")[:-1], "line 3: .*not valid"),
    "zeros.txt": (b"cat\ndog\nee" + bytes(100), "line 3: .*zero bytes"),
    "cut.jsonl": ('{"caption": "cat"}\n"dog"\n{"caption": "ee', "line 3: invalid JSON.*cut short"),
    "keyless.jsonl": ('"cat"\n{"text": "eel"}\n"dog"\n', r'line 2: no key "caption" among \["text'),
    "nested.jsonl": ('"cat"\n{"caption": ["a"]}\n"dog"\n', "line 2: .*neither text nor"),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_is_named_or_skipped_and_counted(tmp_path, name):
    content, cause = BAD_ROWS[name]
    path = save(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{name}, {cause}.*skip_bad_rows=True"):
        texts(path)
    assert texts(path, skip_bad_rows=True) == ["cat", "dog"]
    assert in_order(path, skip_bad_rows=True).skipped == {"empty": 0, "bad": 1, "filtered": 0}


MANY = "".join(f"clip {n}\n" for n in range(5000)).encode()
BAD_FILES = {
    "cut.txt.gz": (gzip.compress(MANY)[:-20], r", line \d+: .*cut short"),
    "cut.txt.zst": (zstandard.compress(MANY)[:-20], r", line \d+: .*cut short"),
    "empty.txt.gz": (b"", ": .*cut short"),
    "other-column.csv": ("id,prompt\n1,cat\n", ', line 1: no column "caption".*"prompt".*set col'),
    "headerless.csv": ("a cat\na dog\n", ', line 1: .*format="text"'),
    "twice.csv": ("caption,caption\na,b\n", ", line 1: two columns"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", ": .*git lfs pull"),
    "workbook.csv": (b"PK\3\4" + bytes(50), ": .*workbook"),
    "reordered.csv": ("id,caption\n1,a\nCaption,ID\nb,2\n", ", line 3: .*in another order"),
    "lists.jsonl": ('["id", "caption"]\n["1", "cat"]\n', ": .*several arrays"),
    "utf-32.txt": ("cat".encode("utf-32"), ": .*UTF-32"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_even_when_bad_rows_are_skipped(tmp_path, name):
    content, cause = BAD_FILES[name]
    with pytest.raises(DataError, match=name + cause):
        texts(save(tmp_path / name, content), skip_bad_rows=True)


def test_an_ambiguity_names_the_option_that_resolves_it(tmp_path):
    path = save(tmp_path / "a.tsv", 'caption\tn\ncat\t1\n"dog"\t2\n')
    with pytest.raises(DataError, match=r"a\.tsv, line 3: .*quoting=True.*quoting=False"):
        texts(path)
    assert texts(path, quoting=True) == ["cat", "dog"]
    assert texts(path, quoting=False) == ["cat", '"dog"']

    path = save(tmp_path / "b.csv", 'caption,n\ncat,2\ndog,"1,234"\n')
    with pytest.raises(Error, match=r'b\.csv, line 3 has "1,234".*decimal_comma=True'):
        texts(path, filter="n > 1.5")
    assert texts(path, filter="n > 1.5", decimal_comma=True) == ["cat"]


def test_a_given_encoding_and_delimiter_are_used(tmp_path):
    path = save(tmp_path / "a.csv", "id:caption\n1:café €5\n".encode("cp1252"))
    assert texts(path, encoding="cp1252", delimiter=":") == ["café €5"]


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ("latin-1 latin_1 iso-8859-15 windows-1252 mac_roman macintosh", "café"),
        ("utf_8 utf-8-sig U8 utf-16-le utf_16_be UTF-16LE utf_16", "猫 \ufffd"),
        ("cp932 shift-jis euc_jp iso2022_jp cp936 gb18030 cp950 big5-hkscs", "日本"),
        ("cp949 euc_kr", "고양이"),
        ("koi8_r cp866 mac_cyrillic", "кот"),
    ],
)
def test_an_encoding_goes_by_pythons_names(tmp_path, names, text):
    for name in names.split():
        assert texts(save(tmp_path / f"{name}.txt", text.encode(name)), encoding=name) == [text]


def test_an_encoding_goes_by_its_names_on_the_web_too(tmp_path):
    path = save(tmp_path / "a.txt", "café".encode("cp1252"))
    assert texts(path, encoding="x-cp1252") == texts(path, encoding="cp-1252") == ["café"]
    with pytest.raises(SettingsError, match='unknown encoding "rot-13"'):
        texts(path, encoding="rot13")


def test_a_repeated_header_of_one_column_is_no_prompt(tmp_path):
    path = save(tmp_path / "a.csv", "caption\na fox\ncaption\na café\nCAPTION\n")
    assert texts(path) == ["a fox", "a café"]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_of_strings_is_its_prompts(tmp_path, indent):
    prompts = [*CAPTIONS, "[a], {b}\n\\"]
    assert texts(save(tmp_path / "a.json", json.dumps(prompts, indent=indent))) == prompts


def test_keys_that_differ_in_case_are_one_column_unless_a_row_has_both(tmp_path):
    # The spellings first meet in different blocks of the scan.
    rows = [{"caption": "x" * 400, "id" if n < 2000 else "ID": n} for n in range(4000)]
    assert values(write(tmp_path / "a.jsonl", rows), "id", threads=2) == list(range(4000))
    path = write(tmp_path / "b.jsonl", [*rows, {"caption": "both", "id": -1, "ID": -2}])
    assert row_ids(in_order(path, filter='"ID" < 2001', threads=2)) == [2000, 4000]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_NONE])
def test_fuzz_whatever_pythons_csv_escapes_comes_back(tmp_path, delimiter, quoting):
    rng = random.Random(0)
    prompts = ["é" + "".join(rng.choices('",\t\n\\ a', k=rng.randint(0, 5))) for _ in range(300)]
    with (path := tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        style = {"delimiter": delimiter, "quoting": quoting, "doublequote": False}
        writer = csv.writer(file, escapechar="\\", **style)
        writer.writerows([("id", "caption"), *enumerate(prompts)])
    assert texts(path, escape="\\", quoting=True) == prompts


DAMAGED = {
    "half-emoji.jsonl": rb'{"caption": "b", "title": "cut \ud83d", "n": 2}',
    "cut-bytes.jsonl": b'{"caption": "b", "title": ["cut \xf0\x9f"], "n": 2}',
    "cut-bytes.csv": b'"cut \xf0\x9f",b,2',
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_in_one_field_matters_only_to_those_who_read_it(tmp_path, name):
    first = b"title,caption,n\nok,a,1" if "csv" in name else b'\n{"caption": "a", "n": 1}'
    path = save(tmp_path / name, first + b"\n" + DAMAGED[name])
    assert (texts(path), values(path, "n")) == (["a", "b"], [1, 2])
    for reading in ({"columns": ["title"]}, {"objects": ["title"]}, {"filter": "title <> ''"}):
        with pytest.raises(DataError, match=f'{name}, line 3: column "title" has half a char'):
            texts(path, **reading)
    with pytest.raises(DataError, match=f"{name}, line [23]"):
        texts(path, column="title")
    assert texts(path, skip_bad_rows=True) == ["a"]


@pytest.mark.parametrize(("suffix", "most"), [("csv", 100_000), ("jsonl", 10_000)])
def test_columns_are_read_up_to_their_limit(tmp_path, suffix, most):
    row = {f"c{n}": n for n in range(1, most)} | {"caption": "cat"}
    assert values(write(tmp_path / f"a.{suffix}", [row]), f"c{most - 1}") == [most - 1]
    with pytest.raises(DataError, match=f"line 1: .* {most} "):
        texts(write(tmp_path / f"b.{suffix}", [row | {"more": 0}]), skip_bad_rows=True)


def test_a_header_that_outruns_the_first_mebibyte_is_refused(tmp_path):
    path = write(tmp_path / "a.csv", [{"caption": "cat", "x" * (1 << 20): 1}])
    with pytest.raises(DataError, match="first MiB"):
        texts(path, skip_bad_rows=True)


def test_a_small_file_cannot_fill_the_cache(tmp_path):
    path = save(tmp_path / "a.txt.zst", zstandard.compress(b"cat\n" * (1 << 20)) * 80)
    with pytest.raises(DataError, match=r"a\.txt\.zst: it unpacks to more than 250 times"):
        texts(path, cache_dir=tmp_path / "cache")
    left = [file for file in (tmp_path / "cache").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in left) < 1000


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_empty_captions_are_skipped_and_counted(tmp_path, suffix):
    rows = [{"id": 1, "caption": caption} for caption in ("", "cat", None, " \t", "dog")]
    stream = in_order(write(tmp_path / f"a.{suffix}", rows))
    assert row_ids(stream) == [1, 4]
    assert (stream.num_rows, stream.skipped["empty"]) == (2, 3)


def test_a_row_over_the_limit_is_refused_unless_the_limit_is_raised(tmp_path):
    long = "x" * (16 << 20)
    path = save(tmp_path / "a.csv", f'{ROWS}2,"{long}"\n')
    with pytest.raises(DataError, match=r"line 3: .*max_row_bytes=16777216; is a quote left"):
        texts(path)
    assert texts(path, max_row_bytes=17 << 20) == ["cat", long]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt", "jsonl", "csv.gz", "parquet"])
def test_fuzz_a_damaged_file_is_read_whole_or_refused(tmp_path, suffix):
    rng = random.Random(suffix)
    rows = [row | {"caption": f'é "{row["id"]}", a\tb'} for row in clips(6)]
    clean = write(tmp_path / f"clean.{suffix}", rows).read_bytes()
    pieces = [
        *(bytes([byte]) for byte in b'",;\t\r\n \0\xff{[\\'),
        b"",
        b"\xef\xbb\xbf",
        b"caption",
    ]
    outcomes = set()
    for number in range(150):
        content = bytearray(clean)
        for _ in range(rng.randint(0, 4)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 3)] = rng.choice(pieces)
        path = save(tmp_path / f"{number}.{suffix}", bytes(content))
        try:
            stream = in_order(path, skip_bad_rows=number % 2 == 0)
            assert len(row_ids(stream)) == stream.num_rows
            outcomes.add("read")
        except DataError as error:
            assert path.name in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_fuzz_whatever_pythons_csv_writes_comes_back(tmp_path, delimiter):
    rng = random.Random(delimiter)
    pieces = [*'",;|\t\n ', "\r\n", "a", "é", "1", "caption"]
    for number in range(150):
        header = rng.sample(["caption", "b", "c"], 3)
        rows = [
            {name: "".join(rng.choices(pieces, k=rng.randint(0, 4))) for name in header}
            | {"c": str(row)}
            for row in range(rng.randint(1, 5))
        ]
        rows[0]["caption"] += '"'
        with (path := tmp_path / f"{number}.csv").open("w", newline="", encoding="utf-8") as file:
            quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            writer = csv.DictWriter(file, header, delimiter=delimiter, quoting=quoting)
            writer.writeheader()
            writer.writerows(rows)
        assert texts(path) == [text for text in captions(rows) if text.strip()], path.read_bytes()
