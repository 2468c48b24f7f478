import gzip
from collections import Counter

import pytest

from tda.errors import UsageError
from tda.evaluation.labels import Split
from tda.io.storage import get_storage
from tda.studies.attention.probing_files import ProbingExample, read_probing_file
from tda.studies.attention.probing_tasks import balance_examples, derive_tasks
from tda.studies.attention.settings import SplitSizes

SIZES = SplitSizes(60, 20, 20)
TASK = 'tr\tPAST\t" It rained , she said .\nva\tPRES\tIt rains .\nte\tPAST\tIt froze .\n'
EXAMPLES = [
    ProbingExample('" It rained , she said .', "PAST", Split.TRAIN),
    ProbingExample("It rains .", "PRES", Split.VALIDATION),
    ProbingExample("It froze .", "PAST", Split.TEST),
]
CONLLU = """# text = The dogs didn't bark, Ada says.
1 The the DET DT _ 2 det _ _
2 dogs dog NOUN NNS Number=Plur 5 nsubj _ _
3-4 didn't _ _ _ _ _ _ _ _
3 did do AUX VBD Tense=Past|VerbForm=Fin 5 aux _ _
4 n't not PART RB _ 5 advmod _ _
5 bark bark VERB VB VerbForm=Inf 8 ccomp _ _
6 , , PUNCT , _ 8 punct _ _
7 science science NOUN NN Number=Sing 8 nsubj _ _
8 says say VERB VBZ Tense=Pres|VerbForm=Fin 0 root _ _
9 . . PUNCT . _ 8 punct _ _

1 Rivers river NOUN NNS Number=Plur 2 nsubj _ _
2 froze freeze VERB VBD Tense=Past|VerbForm=Fin 0 root _ _
3 in in ADP IN _ 4 case _ _
4 May May PROPN NNP Number=Sing 2 obl _ _
5 . . PUNCT . _ 2 punct _ _

1 Short short ADJ JJ _ 0 root _ _
""".replace(" ", "\t")
TREES = """(ROOT
  (S (ADVP-TMP (RB Then)) (, ,) (NP-SBJ (NNS rivers))
    (VP (VBD froze) (PP (IN in) (NP (-LRB- -LRB-) (NNP May) (-RRB- -RRB-)))) (. .)))
( (S (NP-SBJ-1 (DT The) (NN dog)) (VP (VBD saw) (NP (DT a) (NN cat) (-NONE- *))) (. .)) )
"""


def parse_content(directory, content, name="file.txt"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_probing_file(get_storage(str(directory)).stat(str(directory / name)), None)


def get_labels(examples):
    return {example.sentence: example.label for example in examples}


@pytest.mark.parametrize(
    "content",
    [
        TASK,
        gzip.compress(TASK.encode()),
        "\ufeffTense of the main verb\r\n\r\npart\tlabel\tsentence\r\n" + TASK.replace("\n", "\r\n\t\t\r\n"),
        TASK.replace("T\t", "T\t7\t").replace("S\t", "S\t8\t"),
        TASK.replace('" It rained , she said .', '""" It rained , she said ."'),
        TASK.replace("tr", "TR").replace("PAST", "past", 1),
        'tr;PAST;""" It rained , she said .";\nva;PRES;It rains .\nte;PAST;It froze .;\n;;;\n',
    ],
)
def test_read_probing_file_accepts_task_file_variants(tmp_path, content):
    assert parse_content(tmp_path, content).examples == EXAMPLES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TASK + "te\tPAST\n", "line 4 of .* is not tr, va or te"),
        (TASK.replace("\n", "\tchecked\n"), "not in its last column"),
        ("tr,PAST,It froze .\nva,PAST,It cost 1,200 dollars .\n", "line 2 of .* has 4 fields"),
        (TASK.encode() + b"\xe9", "not UTF-8"),
        ("Plain prose.\n", "not a SentEval task"),
        (TREES + "(S (NP", "do not match"),
        (CONLLU + "\nx\ty\n", "not valid CoNLL-U"),
    ],
)
def test_read_probing_file_rejects_malformed_file_with_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        parse_content(tmp_path, content)


def test_read_probing_file_rejects_line_over_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("tda.io.readers.source.MAX_ROW_BYTES", 1000)
    with pytest.raises(UsageError, match=r"line 4 of .* is too long"):
        parse_content(tmp_path, f"{TASK}te\tPRES\t{'word ' * 400_000}\n")


def test_derive_tasks_labels_length_tense_and_subject_number(tmp_path):
    tasks = derive_tasks(parse_content(tmp_path, CONLLU).dependencies, [], SIZES)
    first, second = "The dogs did n't bark , science says .", "Rivers froze in May ."
    assert set(tasks) == {"sentence_length", "bigram_shift", "past_present", "subj_number"}
    assert get_labels(tasks["sentence_length"]) == {first: "1", second: "0"}
    assert get_labels(tasks["past_present"]) == {first: "PRES", second: "PAST"}
    assert get_labels(tasks["subj_number"]) == {first: "NN", second: "NNS"}


def test_derive_tasks_labels_depth_and_top_constituents(tmp_path):
    tasks = derive_tasks([], parse_content(tmp_path, TREES).trees, SIZES)
    first, second = "Then , rivers froze in ( May ) .", "The dog saw a cat ."
    assert get_labels(tasks["tree_depth"]) == {first: "5"}
    assert get_labels(tasks["top_constituents"]) == {first: "ADVP_NP_VP_.", second: "NP_VP_."}


def test_derive_tasks_swaps_adjacent_words_and_keeps_verb_in_one_split(tmp_path):
    second = CONLLU.split("\n\n")[1]
    content = "\n\n".join(second.replace("Rivers", f"R{n}").replace("froze", "abcdefgh"[n % 8]) for n in range(200))
    tasks = derive_tasks(parse_content(tmp_path, content).dependencies, [], SIZES)
    for sentence, label, _ in tasks["bigram_shift"]:
        middle = ["verb" if len(word) == 1 else word for word in sentence.split()[1:-1]]
        assert middle in ([["in", "verb", "May"], ["verb", "May", "in"]] if label == "I" else [["verb", "in", "May"]])
    assert 80 < Counter(label for _, label, _ in tasks["bigram_shift"])["I"] < 120
    assert len({(sentence.split()[1], part) for sentence, _, part in tasks["past_present"]}) == 8


def test_balance_examples_returns_balanced_disjoint_splits():
    examples = [ProbingExample(f"{part} {n}", "AB"[n % 5 == 0], part) for part in list(Split)[1:] for n in range(100)]
    balanced = balance_examples(
        [*examples, *(example._replace(split=Split.TRAIN) for example in examples)], SplitSizes(60, 20, 21)
    )
    assert Counter((example.split, example.label) for example in balanced) == {
        (part, label): count for part, count in zip(list(Split)[1:], (20, 10, 10), strict=True) for label in "AB"
    }
    assert all(example.sentence.startswith(str(example.split)) for example in balanced)
    assert balance_examples(examples[:200], SIZES) == []
