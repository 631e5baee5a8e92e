import json
import pickle

import pyarrow as pa
import pytest
from step_fixtures import origins, run, values

import feedline as fl
from feedline.data.corpus.steps.tokenize import Tokenize
from feedline.data.corpus.values import mixed_array
from feedline.errors import ArgumentError

tokenizers = pytest.importorskip("tokenizers")

TEXTS = ["the cat sat on the mat, and the dog too", "", "é 猫\n"]
BOS, EOS = 0, 1
CHAT = [
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "the cat"},
    {"role": "user", "content": "猫?"},
    {"role": "assistant", "content": "a  dog é"},
]
PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"


def trained(template="<s> $A"):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<turn>", "<end>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return tokenizer


def saved(folder, **settings):
    trained().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def bare(text):
    return trained().encode(text, add_special_tokens=False).ids


def test_a_vocabulary_of_whole_words_needs_no_token_for_unknown_ones():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "AC": 1, "GT": 2}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>"])
    assert values(run(Tokenize(tokenizer), {"text": ["GT AC"]})) == {"input_ids": [[2, 1, 0]]}


@pytest.mark.parametrize(
    ("template", "before"), [("$A", []), ("<s> $A", [BOS]), ("<s> $A </s>", [BOS])]
)
def test_text_ends_in_one_end_token_and_is_never_cut_or_padded(template, before):
    tokenizer = trained(template)
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    definition = tokenizer.to_str()
    output = run(Tokenize(tokenizer), {"text": [*TEXTS, "cat</s>"], "id": [1, 2, 3, 4]})
    expected = [[*before, *bare(text), EOS] for text in [*TEXTS, "cat"]]
    assert values(output) == {"id": [1, 2, 3, 4], "input_ids": expected}
    assert output["input_ids"].type == pa.list_(pa.int32())
    assert origins(output) == [100, 101, 102, 103]
    assert tokenizer.to_str() == definition


def test_the_end_token_is_read_from_a_folder(tmp_path):
    def step(source=tmp_path):
        return Tokenize(source, "body")

    def end(step):
        return values(run(step, {"body": [b"cat"]}))["input_ids"][0][-1]

    saved(tmp_path)
    assert end(first := step()) == EOS
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    assert end(step(str(tmp_path))) == 2
    saved(tmp_path, eos_token={"content": "<end>"})
    assert end(last := step(tmp_path / "tokenizer.json")) == 3
    assert first.identity() != last.identity() == step().identity()
    (tmp_path / "tokenizer.json").unlink()
    assert end(pickle.loads(pickle.dumps(last))) == 3


def test_the_description_follows_the_vocabulary():
    larger = trained()
    larger.add_tokens(["new"])
    assert Tokenize(trained()).describe() == Tokenize(trained()).describe()
    assert Tokenize(trained()).describe() != Tokenize(larger).describe()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a", None]}, r"'text' in row 101 of a\.jsonl: it is null"),
        ({"text": [b"a", b"\xff"]}, "row 101 .* not UTF-8"),
        ({"text": [1]}, "neither text nor messages"),
        ({"texts": ["a"]}, "no column 'text' to tokenize in .* Did you mean 'texts'"),
        ({"text": [CHAT]}, "has no chat template"),
        ({"text": [["a"]]}, "a message needs a role and a content"),
        ({"text": [[{"role": "bot", "content": "a"}]]}, "the role 'bot', and no role 'assistant'"),
    ],
)
def test_what_cannot_be_tokenized_is_named(columns, message):
    with pytest.raises(fl.FeedlineError, match=message):
        run(Tokenize(trained()), columns)


def test_an_unusable_tokenizer_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="not a builtin_function"):
        Tokenize(len)
    with pytest.raises(ArgumentError, match="no such file or folder"):
        Tokenize(tmp_path / "missing").identity()
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(fl.DataError, match=r"Cannot read .*tokenizer\.json"):
        Tokenize(tmp_path).identity()
    (random := trained()).model.dropout = 0.1
    with pytest.raises(ArgumentError, match="cache=False"):
        Tokenize(random).identity()
    endless = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    with pytest.raises(ArgumentError, match="no end-of-text token"):
        run(Tokenize(endless), {"text": ["a"]})


def turns(body):
    return "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n" + body + "{% endfor %}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "learned"),
    [
        (turns("{{ m.content }}<end>\n") + PROMPT, "the cat<end>a  dog é<end>"),
        (turns("{{ m.content }}\n\n") + PROMPT, "the cat\n\na  dog é\n\n"),
        (
            turns(
                "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
                "{% else %}{{ m.content }}{% endif %}<end>\n"
            ),
            "the cat<end>a  dog é<end>",
        ),
        (
            turns("{{ 'hm ' if loop.last and loop.index is even }}{{ m.content }}<end>") + PROMPT,
            "the cat<end>hm a  dog é<end>",
        ),
        (
            turns("{{ m.content }}<end>")
            + PROMPT
            + "{{ '' if add_generation_prompt else '</s>' }}",
            "the cat<end>a  dog é<end></s>",
        ),
        (
            "{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' "
            "else ' ' + m.content + eos_token }}{% endfor %}",
            " the cat</s> a  dog é</s>",
        ),
    ],
)
def test_a_chat_has_labels_on_the_assistants_turns(template, learned, tmp_path):
    import transformers

    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained(), **special)
    tokenizer.save_pretrained(tmp_path)
    names = {"user": "human", "assistant": "gpt"}
    sharegpt = [{"from": names[each["role"]], "value": each["content"]} for each in CHAT]
    for source, chat in ((tokenizer, CHAT), (tmp_path, sharegpt)):
        output = values(run(Tokenize(source, "messages"), {"messages": [chat, chat[:1]]}))
        assert list(output) == ["input_ids", "labels"]
        ids, labels = output["input_ids"][0], output["labels"][0]
        assert ids == tokenizer.apply_chat_template(CHAT)["input_ids"]
        assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
        assert tokenizer.decode([label for label in labels if label != -100]) == learned
        assert set(output["labels"][1]) == {-100}


@pytest.mark.slow
def test_tools_reach_the_template_and_its_date_is_fixed(tmp_path):
    body = "{{ m.tool_calls | tojson if 'tool_calls' in m else m.content }}<end>"
    head = "{{ tools | tojson }}{{ strftime_now('%Y') }}"
    step = Tokenize(saved(tmp_path, chat_template=head + turns(body) + PROMPT), "chat")
    chat = [CHAT[0], {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    output = values(run(step, {"chat": [chat], "tools": ['[{"name": "f"}]']}))
    assert trained().decode(output["input_ids"][0]).startswith('[{"name": "f"}]2025user\nthe cat')
    assert [n for n in output["labels"][0] if n != -100] == bare('[{"name": "f"}]<end>')


@pytest.mark.slow
def test_turns_that_cannot_be_found_are_refused(tmp_path):
    template = "{% for m in messages | reverse %}{{ m.content }} {% endfor %}"
    with pytest.raises(fl.DataError, match=r"row 100 .* message 1 cannot be found exactly"):
        run(Tokenize(saved(tmp_path, chat_template=template), "chat"), {"chat": [CHAT]})


@pytest.mark.slow
def test_half_a_surrogate_pair_becomes_the_replacement_character(tmp_path):
    folder = saved(tmp_path, chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")

    def tokens(letter, make):
        return values(run(Tokenize(folder), {"text": mixed_array([make(f"the {letter} cat")])}))

    for make in (str, lambda text: [{"role": "user", "content": text}]):
        assert tokens("\ud83d", make) == tokens("\ufffd", make)


def test_a_second_tokenize_does_not_overwrite_the_first(tmp_path, new_machine):
    (path := tmp_path / "a.jsonl").write_text('{"question": "the", "answer": "cat"}')
    with pytest.raises(ArgumentError, match="overwrite the input_ids"):
        fl.Shards(path).tokenize(trained(), "question").tokenize(trained(), "answer")
