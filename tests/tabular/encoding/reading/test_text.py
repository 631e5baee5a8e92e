import pytest

from feedline.errors import DataError
from feedline.tabular.encoding.reading.text import TextFile
from feedline.tabular.encoding.rules import Rules

PLAIN = "x,y\n" + "1,plain\n" * 40


@pytest.fixture
def read(write):
    def read(content):
        return b"".join(
            block
            for block, _ in TextFile(write(content), "data.csv", Rules(), None, None).blocks(64)
        )

    return read


@pytest.mark.parametrize("cell", ["£5", "20 °C", "été", "½"])
@pytest.mark.parametrize("above", ["x,y\n", PLAIN])
def test_western_text_is_read_wherever_it_starts(read, above, cell):
    text = above + f"2,{cell}\n" * 12
    assert read(text.encode("cp1252")) == text.encode()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("cell", ["£5", "東京", "🙂"])
def test_wide_encodings_are_told_apart(read, encoding, cell):
    text = "x,y\n" + f"2.5,{cell}\n" * 40
    assert read(text.encode(encoding)) == text.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{PLAIN}2,Москва\n".encode("cp1251"), "line 42: .* neither UTF-8 nor Western"),
        (f"é{PLAIN}".encode() + b"2,\xe9\n", "line 42: .* are not utf-8"),
        ("é,ü\n".encode() + b"2,\xe9\n", "line 2: .* are not utf-8"),
        (PLAIN.encode("utf-16")[:-1], "cut short"),
    ],
)
def test_text_that_would_be_misread_is_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)
