"""Text files that can be read in two ways: each is refused, with the option that settles it."""

import csv

import pytest

from tokenstream import DataError, Error

from .support import save, texts, values


def refusal(source, **options):
    with pytest.raises(DataError) as caught:
        texts(source, **options)
    return caught.value


def tsv(path, prompts):
    rows = (f"{n}.mp3\t{prompt}\t2\n" for n, prompt in enumerate(prompts))
    return save(path, "path\tcaption\tvotes\n" + "".join(rows))


@pytest.mark.parametrize(
    ("first", "before", "between"),
    [
        ("plain", 100, 4000),
        ("plain", 0, 0),
        ('"Yes, I do."', 40_000, 3),
        ('"a 12"" pizza"', 40_000, 200),
    ],
)
def test_stray_quotes_in_a_tsv_do_not_swallow_rows(tmp_path, first, before, between):
    filler = ["A sentence of no interest."]
    prompts = [first, *filler * before, '"We shall see.', *filler * between, 'That was all."']
    path = tsv(tmp_path / "a.tsv", prompts)
    error = refusal(path, skip_bad_rows=True)
    assert f"a.tsv, line {before + 3}: a quote joins {between + 2} lines" in str(error)
    assert error.option == "quoting"
    assert texts(path, quoting=False) == prompts
    assert len(texts(path, quoting=True)) == before + 2


def test_code_that_a_program_quoted_is_not_taken_for_rows(tmp_path):
    programs = ["def f():\n\treturn 1", 'print("a")']
    with (path := tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("id", "caption"), *enumerate(programs)])
    assert texts(path) == programs


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("prompt", ['a sign reading "open" on a door', '12" pizza, hot', 'a 12"'])
def test_sparks_escapes_are_named(tmp_path, delimiter, prompt):
    escaped = prompt.replace('"', '\\"')
    content = f'id|caption\n1|"{escaped}"\n2|C:\\data\n'.replace("|", delimiter)
    path = save(tmp_path / "a.csv", content)
    error = refusal(path)
    assert (error.option, "line 2" in str(error)) == ("escape", True)
    assert texts(path, escape="\\") == [prompt, "C:\\data"]


@pytest.mark.parametrize(("delimiter", "format"), [("\t", "tsv"), (",", "csv"), (";", "csv")])
@pytest.mark.parametrize("column", ["caption", "misspelt"])
def test_a_table_saved_as_txt_is_not_taken_for_prompts(tmp_path, delimiter, format, column):
    lines = [line.replace("|", delimiter) for line in ("id|Caption", "1|a fox", "2|a café")]
    path = save(tmp_path / "a.txt", "\r\n".join(lines).encode("utf-16"))
    assert f'set format="{format}"' in str(refusal(path, column=column))
    assert texts(path, format=format) == ["a fox", "a café"]
    assert texts(path, format="text") == lines


@pytest.mark.parametrize(
    "prompts",
    [
        ["a poster, text, red", "a fox, snow, dusk", "a cat, 4k, 2024"],
        ["a fox\tblurry", "a cat\tdark", "an eel\twet"],
        ["a fox\t1", "a cat\t2", "an eel\t3"],
        ["sign,text", "a fox", "a cat"],
    ],
)
def test_prompts_may_hold_delimiters_under_any_column_name(tmp_path, prompts):
    assert texts(save(tmp_path / "a.txt", "\n".join(prompts)), column="text") == prompts


@pytest.mark.parametrize(
    "content",
    [
        "caption;score;frames\nshort;4,75;250\nlong;5,1;1.250\n",
        "caption;frames\nshort;250\nlong;1.250\n",
        'caption,score,frames\nshort,"4,75",250\nlong,"5,1",1.250\n',
    ],
)
def test_a_point_that_may_separate_thousands_is_not_read_as_a_fraction(tmp_path, content):
    path = save(tmp_path / "a.csv", content)
    with pytest.raises(Error, match=r'line 3 has "1.250", whose point may separate thousands'):
        texts(path, filter="frames > 100")
    assert texts(path, filter="CAST(REPLACE(frames, '.', '') AS BIGINT) > 1000") == ["long"]
    assert values(path, "frames", decimal_comma=False) == [250, 1.25]


def test_three_decimals_are_a_fraction_only_in_the_files_own_style(tmp_path):
    points = save(tmp_path / "a.csv", "caption;a;b;c\nx;4.5;4.125;1,250\ny;4;5.250;2\n")
    assert (values(points, "b"), values(points, "c")) == ([4.125, 5.25], ["1,250", "2"])
    assert values(save(tmp_path / "b.csv", "caption,n\nx,4.125\ny,4\n"), "n") == [4.125, 4]
    assert values(save(tmp_path / "c.csv", "caption;n\nx;4,125\ny;4\n"), "n") == [4.125, 4]


def test_one_file_in_another_encoding_is_named_with_a_warning_for_the_rest(tmp_path):
    save(tmp_path / "a.csv", "id,caption\n1,a café\n")
    save(tmp_path / "b.csv", "id,caption\n2,a café\n".encode("cp1252"))
    with pytest.raises(DataError, match=r"b\.csv, line 2: .*convert this file.*to every file"):
        texts(tmp_path)


def test_json_lines_saved_as_txt_are_not_taken_for_prompts(tmp_path):
    path = save(tmp_path / "a.txt", '{"caption": "a fox"}\n')
    assert refusal(path).option == "format"
    assert texts(path, format="jsonl") == ["a fox"]
    assert texts(path, column="prompt") == texts(path, format="text") == ['{"caption": "a fox"}']


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("start", ["\n\n<!DOCTYPE html>", '\ufeff<HTML lang="en">', "<html>"])
def test_a_saved_web_page_is_not_taken_for_data(tmp_path, name, start):
    path = save(tmp_path / name, f"{start}\n<title>prompts</title>\n")
    with pytest.raises(DataError, match=f"{name}: the file is a web page"):
        texts(path)
    assert texts(path, format="text")[-1] == "<title>prompts</title>"
