"""Runs' folders that are written by hand, and a reader of pages that needs no browser."""

import json
from html.parser import HTMLParser

from tests.training.support import load
from trainer.config.load import PACKAGE, to_yaml
from trainer.runs.folder import RunFolder

VIDEO_TEACHER = PACKAGE / "demo/video_teacher"
HOSTILE = [
    "<script>window.hacked = 1</script> red ring",
    '"><img src=x onerror="window.hacked = 1"> blue',
    "</template></td>{{ 7 * 7 }} $\\frac{a$ &amp; 猫",
]


def write_run(folder, lines=(), changes=None, scores=None):
    RunFolder(folder).write_config(to_yaml(load(folder, changes)[1]))
    if lines:
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if scores:
        (folder / "eval.json").write_text(json.dumps(scores))
    return folder


def by_set(many, one, student):
    return {"teacher_many_steps": many, "teacher_1_step": one, "student_1_step": student}


SCORES = {
    "step": 2,
    "headline": "This student equals its teacher at about 6 steps of 50.",
    "distance": by_set(0.01, 0.9, 0.25),
    "distance_error": by_set(0.02, None, 0.03),
    "ladder": [
        {"steps": 1, "passes": 2, "distance": 0.9, "distance_error": 0.05},
        {"steps": 8, "passes": 16, "distance": 0.2, "distance_error": None},
    ],
    "equivalent_steps": {"steps": 6.0, "low": 4.5, "high": None, "score": "layout"},
    "accuracies": [0.5, 0.75],
    "before_training": {"perplexity": 31.5},
    "weights": "/home/someone/student.pt",
}


class Page(HTMLParser):
    """A report's table rows, its charts by title, and the files that its videos play."""

    def __init__(self, folder):
        super().__init__()
        self.rows, self.charts, self.videos = [], {}, []
        self._folder, self._in_cell = folder, False
        self.html = (folder / "index.html").read_text()
        self.feed(self.html)
        self.rows = [[" ".join(cell.split()) for cell in row] for row in self.rows]

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True
        elif tag == "img" and attributes["src"].endswith(".webp"):
            self.videos.append(self._folder / attributes["src"])
        elif tag == "img" and attributes["src"].endswith(".svg"):
            title = attributes["alt"].removeprefix("A chart of ")
            self.charts[title] = self._folder / attributes["src"]

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, text):
        if self._in_cell:
            self.rows[-1][-1] += text
