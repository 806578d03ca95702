import pytest

from onnx_fp16 import InputError
from onnx_fp16.samples.readers.columns import NamedColumns
from onnx_fp16.samples.readers.tables import Table

CLEAN = 'text,label\n"good, fine; é",1\n"a ""bad"" film",0\n'
EXAMPLES = [("good, fine; é", "1"), ('a "bad" film', "0")]


@pytest.fixture
def read(tmp_path):
    def run(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(example.text, example.label) for example in Table(tmp_path / name, NamedColumns(**options))]

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        'Text;Label\n"good, fine; é";1\n"a ""bad"" film";0',
        'sep=;\ntext;label\n"good, fine; é";1\n"a ""bad"" film";0',
        'text\tlabel\ngood, fine; é\t1\n"a ""bad"" film"\t0',
        "Sentences,\nexported on Monday, by me\n\n" + CLEAN,
        ',,\n, TEXT , Label ,\n\n,"good, fine; é", 1 ,\n,,\n,"a ""bad"" film",0,\n,,\n',
        'id,label,tweet_id,sentence\n7,1,1,"good, fine; é"\nid,label,tweet_id,sentence\n8,0,2,"a ""bad"" film"',
        "Sentences\n" + CLEAN.replace("text", "Tweet"),
    ],
)
def test_a_saved_table_reads_as_the_clean_one(read, content):
    assert read(content) == EXAMPLES


def test_json_lines_may_have_a_mark_blank_lines_and_capitals(read):
    assert read('\ufeff{"Text": "a", "Label": 1}\r\n\r\n{"label": 0, "text": "b"}', "d.jsonl") == [("a", 1), ("b", 0)]


@pytest.mark.parametrize("texts", [['"so bad', 'so good"'], ['"Up" is good', "plain"]])
def test_quotes_in_an_unquoted_tsv_are_text(read, texts):
    assert read("sentence\tlabel\n{}\t0\n{}\t1\n".format(*texts), "d.tsv") == [(texts[0], "0"), (texts[1], "1")]


def test_a_single_column_keeps_its_commas(read):
    assert read('text\ngood, fine\n"bad, dull"') == [("good, fine", None), ("bad, dull", None)]
    assert read("good, fine\n\nbad", "d.txt") == [("good, fine", None), ("bad", None)]


def test_pairs_are_found_and_columns_can_be_named(read):
    assert read("Sentence 1,Sentence 2,label\na,b,1") == [(("a", "b"), "1")]
    assert read("text,x,y,label\nt,a,0,1", texts=("X",), label="y") == [("a", "0")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,label\n1,0", "no header"),
        ("good,1\nbad,0", "no header.*--text-column"),
        ("text,label\ngood, fine,1", "line 2: has more cells"),
        ('text,label\n"a\nb",1\n\nbad,', "line 5: the 'label' is empty"),
        ('text,label\n"good,1\nbad,0', "line 2: its quotes"),
        ("text,label,Label\na,1,0", "two columns are called 'label'"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("cp1252"), "UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_line(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
