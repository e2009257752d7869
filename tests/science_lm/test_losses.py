"""The five terms, against closed forms and a plain computation in fp64."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.science_lm.support import Bench, write_model
from trainer.recipes.science_lm.data import collate
from trainer.recipes.science_lm.documents import Piece, find_citations, find_equations


@pytest.fixture
def bench(llama):
    return Bench(llama)


def test_every_term_matches_a_plain_computation(tmp_path):
    model = write_model(tmp_path, "phi").double()
    bench = Bench(tmp_path)
    heads = bench.network.heads
    for weight in heads.parameters():
        torch.nn.init.normal_(weight)
    # Each letter of the second line describes the token above it, and µ is two tokens.
    cases = [
        ("µ $a=7$ in [12]", "...eeeee....cccc.", {"domain": 2}),
        ("9 or 3 µm, $x$", ".....eeee.......", {"equations": [(5, 8)]}),
        ("[4] Lee", "....ccc.", {"domain": 5, "citations": [(4, 7)]}),
    ]
    documents = [bench.document(text, **notes) for text, _, notes in cases]
    digits = [bench.tokenizer.library.convert_tokens_to_ids(str(value)) for value in range(10)]
    wanted = {}
    for document, (_, marks, notes) in zip(documents, cases, strict=True):
        ids = torch.from_numpy(document.tokens.ids)
        states = model.model(ids[None]).last_hidden_state[0]
        logits = model.lm_head(states)
        if "domain" in notes:
            loss = F.cross_entropy(
                heads.domain(states.mean(0).float()), torch.tensor(notes["domain"])
            )
            wanted.setdefault("domain_loss", []).append(loss)
        for place, (target, mark) in enumerate(zip(ids[1:].tolist(), marks[1:], strict=True)):
            losses = {"lm_loss": -logits[place].log_softmax(-1)[target]}
            cited = heads.citation(states[place].float())[0]
            losses["citation_loss"] = -F.logsigmoid(cited if mark == "c" else -cited)
            if mark == "e":
                losses["equation_loss"] = losses["lm_loss"]
            if target in digits:
                distances = (torch.arange(10) - digits.index(target)).abs()
                losses["numerical_loss"] = (logits[place, digits].softmax(-1) * distances).sum()
            for term, loss in losses.items():
                wanted.setdefault(term, []).append(loss)
    means = {term: (sum(losses) / len(losses)).float() for term, losses in wanted.items()}
    torch.testing.assert_close(bench.terms(documents[:2], documents[2:]), means)


def test_an_all_equation_batch_makes_the_first_two_terms_equal(bench):
    document = bench.document("$" + "a+b" * 20 + "$")
    # The end token is no part of any equation, so the piece stops before it.
    inputs = collate([[Piece(document, 0, document.length - 1)]], [], packs=True)
    language, equations, *_ = bench.network(bench.objective, inputs)
    assert equations == language > 0
    assert inputs.counts["equation_loss"] == inputs.counts["lm_loss"]


def test_zeroed_heads_give_chance(bench):
    terms = bench.terms([bench.document("See [1].", domain=0), bench.document("Not.", domain=3)])
    assert terms["domain_loss"].item() == pytest.approx(math.log(8))
    assert terms["citation_loss"].item() == pytest.approx(math.log(2))


@pytest.mark.parametrize(("text", "distance"), [("a0", 4.5), ("a4", 2.5), ("a04", 3.5)])
def test_uniform_digits(bench, text, distance):
    with torch.no_grad():
        bench.network.model.lm_head.weight[list(bench.tokenizer.digits)] = 0.5
    terms = bench.terms([bench.document(text)])
    assert terms["numerical_loss"].item() == pytest.approx(distance)


def test_empty_terms_are_zero_and_stay_in_the_graph(bench):
    terms = bench.terms([bench.document("Only words.")])
    assert terms["equation_loss"] == terms["domain_loss"] == terms["numerical_loss"] == 0
    sum(terms.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in bench.network.parameters())


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("so $x$ and $$ y $$.", ["$x$", "$$ y $$"]),
        (r"\(a\), \[ b \]", [r"\(a\)", r"\[ b \]"]),
        ("\\begin{align*}\na\n\nb\\end{align*}", ["\\begin{align*}\na\n\nb\\end{align*}"]),
        (r"\begin{equation}a\end{equation} \begin{table}", [r"\begin{equation}a\end{equation}"]),
        (r"\( stray \[a \\[2pt] b\]", [r"\[a \\[2pt] b\]"]),
        ("costs $5 or $10, and $5-$7", []),
        ("from $5 to $x+1$", ["$x+1$"]),
        (r"\$a\$ and $b\$c$", [r"$b\$c$"]),
        ("$ a$ then\n\n$b $", []),
        ("$one\n\nparagraph$ \\\\[2pt] on \\]", []),
    ],
)
def test_equations_are_detected(text, found):
    assert [text[start:end] for start, end in find_equations(text)] == found


@pytest.mark.parametrize(
    "citation",
    [
        "[1]",
        "[2, 5–7]",
        "(Smith, 2019)",
        "(Müller et al., 2020a; O'Neil & Li 1998, p. 4)",
        "(see van der Berg and Wu, 2001)",
        "Smith et al. (2020)",
        r"\cite{a,b}",
        r"\citep[p.~3]{key}",
        "doi:10.1000/xyz(12)-3",
        "https://doi.org/10.1038/nature14539",
        "arXiv:2411.02083v2",
        "arXiv:hep-th/9901001",
    ],
)
def test_citations_are_detected(citation):
    text = f"as shown in {citation}."
    assert [text[start:end] for start, end in find_citations(text, [])] == [citation]


@pytest.mark.parametrize(
    "text", ["$x[1]$", "[0, 1]", "(n = 2019)", "(May 2004)", "(ISO 2001)", "in (2019)", "10.25/3"]
)
def test_other_brackets_are_no_citations(text):
    assert find_citations(text, find_equations(text)) == []
