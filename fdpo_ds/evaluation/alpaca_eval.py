"""AlpacaEval 2, following the protocol and the file formats of tatsu-lab/alpaca_eval."""

import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fdpo_ds.common.errors import UserError
from fdpo_ds.data.messages import Messages, turn
from fdpo_ds.evaluation.benchmark import Benchmark, Outcome, recorded_answer, sample
from fdpo_ds.evaluation.benchmark_files import BenchmarkFiles, Number, Pinned, Row, read_rows, read_template
from fdpo_ds.evaluation.candidates import Candidate
from fdpo_ds.evaluation.length_control import LengthControl
from fdpo_ds.evaluation.settings import AlpacaEvalSettings
from fdpo_ds.judging.judge import Case, Judgment, VerdictFormat, check_failures
from fdpo_ds.judging.prompts import filled

_HUB = "https://huggingface.co/datasets/tatsu-lab/alpaca_eval/resolve/2edc6fad8be6b14ea7230aabfd08188da6b8b814"
BASELINE = Pinned(
    "alpaca_eval_gpt4_baseline.json",
    f"{_HUB}/alpaca_eval_gpt4_baseline.json",
    "83db546b872ddebee8965fd05fa48461ee3c32bc695c62fb57f2d214ff741ec4",
)
GAMED = Pinned(
    "df_gamed.csv", f"{_HUB}/df_gamed.csv", "97aeec3f1c7de6dee6fd31fe66f1702623f4614c3efe1c6fc5f4927cd5fd674d"
)
PROMPT = Pinned(
    "alpaca_eval_clf.txt",
    "https://raw.githubusercontent.com/tatsu-lab/alpaca_eval/cd543a149df89434d8a54582c0151c0b945c3d20"
    "/src/alpaca_eval/evaluators_configs/alpaca_eval_clf_gpt4_turbo/alpaca_eval_clf.txt",
    "784227e6dc2832fc08c43d2c8ea3a308e7523780187a1aaad2f85e30bac85f62",
)
_VERDICT_FORMAT = VerdictFormat(("m", "M"), temperature=1)


class _Output(Row):
    instruction: str
    output: str
    generator: str | None = None
    dataset: str | None = None


class _Annotation(Row):
    instruction: str
    output_1: str
    output_2: str
    preference: Number
    generator_2: str | None = None
    annotator: str | None = None


class AlpacaEval(Benchmark):
    """Rows are always keyed by their instruction's position in the baseline, whatever their order in a file."""

    settings: AlpacaEvalSettings

    def prepare(self) -> list[int]:
        settings, judge = self.settings, self.judge
        self._files = BenchmarkFiles(settings.data_dir, settings.cache_dir)
        self._baseline = [row for _, row in read_rows(self._files.get(BASELINE), _Output)]
        self._chosen = sample(len(self._baseline), settings.max_prompts, settings.seed)
        self._rows = [self._baseline[index] for index in self._chosen]
        self._template = _read_chatml(self._files.get(PROMPT)) if judge else []
        self._control = None
        if settings.length_controlled and (judge or settings.annotations) and len(self._chosen) == len(self._baseline):
            file = self._files.get(GAMED, ", or pass --length_controlled false")
            self._control = LengthControl.read(file, len(self._baseline))
        self._recorded: dict[str, dict[int, Any]] = {}
        if settings.annotations:
            self._recorded = self._read(settings.annotations, _Annotation, "generator_2")
        elif settings.model_outputs:
            self._recorded = self._read(settings.model_outputs, _Output, "generator")
        return [len(self._rows)] * len(self.candidates or self._recorded)

    def outcomes(self) -> Iterator[Outcome]:
        for name, rows in self._recorded.items():
            outcome = Outcome(Candidate(name, name))
            if self.settings.annotations:
                yield self._from_annotations(outcome, rows)
            else:
                yield self._judged(outcome, [recorded_answer(rows[index].output) for index in self._chosen])
        for candidate in self.candidates:
            replies = self.answerer.answer(candidate, [[turn("user", row.instruction)] for row in self._rows])
            yield self._judged(self.generated(candidate, replies), [reply.text for reply in replies])

    def _read(self, file: Path, kind: type[Row], model_field: str) -> dict[str, dict[int, Any]]:
        indices = {_normal(row.instruction): index for index, row in enumerate(self._baseline)}
        models: dict[str, dict[int, Any]] = {}
        row: Any
        for place, row in read_rows(file, kind):
            if (index := indices.get(_normal(row.instruction))) is None:
                raise UserError(f"{place}: {row.instruction!r:.60} is not one of AlpacaEval's instructions.")
            if kind is _Annotation and _normal(row.output_1) != _normal(self._baseline[index].output):
                raise UserError(f"{place}: output_1 is not the baseline's answer, so this is not AlpacaEval 2.")
            if models.setdefault(getattr(row, model_field) or file.name, {}).setdefault(index, row) != row:
                raise UserError(f"{place}: an earlier row has the same model and instruction. Keep one.")
        for name, rows in models.items():
            if kind is _Output and (missing := set(self._chosen) - rows.keys()):
                first = self._baseline[min(missing)].instruction
                raise UserError(f"{file} lacks {len(missing)} answers of {name}, such as that to {first!r:.60}.")
        return models

    def _case(self, row: _Output, output: str) -> Case:
        first, second = (output, row.output) if _is_swapped(row.instruction) else (row.output, output)
        prompt = filled(self._template, instruction=row.instruction, output_1=first, output_2=second)
        return Case([turn("user", row.instruction)], (first, second), prompt)

    def _judged(self, outcome: Outcome, outputs: list[str]) -> Outcome:
        if self.judge:
            judgments = self.judge.compare(list(map(self._case, self._rows, outputs)), _VERDICT_FORMAT)
            outcome.judgments = list(map(_as_preference, self._rows, judgments))
            outcome.protocol |= self.judge.protocol(judgments)
        return self._finished(outcome, outputs)

    def _from_annotations(self, outcome: Outcome, rows: dict[int, _Annotation]) -> Outcome:
        name, file, own = outcome.candidate.name, self.settings.annotations, [rows.get(index) for index in self._chosen]
        outcome.judgments = [_recorded_judgment(row.preference) if row else Judgment(None, "missing") for row in own]
        check_failures(outcome.judgments, len(own), self.settings.max_failed_share, f"of {name} in {file}")
        annotators = sorted({row.annotator for row in rows.values() if row.annotator}) or ["unnamed"]
        if len(annotators) > 1:
            raise UserError(f"{file} mixes the judges {' and '.join(annotators)} for {name}. Keep one.")
        outcome.protocol = {"judge": annotators[0], "judge_mode": "recorded"}
        return self._finished(outcome, [row.output_2 if row else None for row in own])

    def _finished(self, outcome: Outcome, outputs: Sequence[str | None]) -> Outcome:
        """Adds the metrics and the output files. An output is None where a file of annotations lacks its row."""
        name, judgments, baseline = outcome.candidate.name, outcome.judgments, self._rows
        answered = [(position, output) for position, output in enumerate(outputs) if output is not None]
        outcome.protocol |= {"prompts": len(baseline), "altered_files": self._files.altered}
        outcome.metrics["avg_length"] = int(np.mean([len(output) for _, output in answered]))
        rows = [baseline[i].model_dump() | {"output": output, "generator": name} for i, output in answered]
        outcome.files["model_outputs.json"] = json.dumps(rows, indent=2)
        if judgments:
            wins = np.array([judgment.value for judgment in judgments], float) - 1
            lengths = np.array([np.nan if output is None else len(output) for output in outputs], float)
            gaps = [len(row.output) for row in baseline] - lengths
            controlled = self._control.win_rate(wins, gaps) if self._control else None
            outcome.metrics = _win_rates(wins[~np.isnan(wins)]) | outcome.metrics
            outcome.metrics["length_controlled_winrate"] = controlled
            judge_name = outcome.protocol["judge"]
            rows = [_annotation(baseline[i], output, name, judge_name, judgments[i]) for i, output in answered]
            outcome.files["annotations.json"] = json.dumps(rows, indent=2)
        return outcome


def _normal(text: str) -> str:
    """The form in which texts are matched, because editors and spreadsheets change white space."""
    return " ".join(text.split())


def _is_swapped(instruction: str) -> bool:
    """AlpacaEval's seeded coin flip. If it is true, the judge reads the model's answer before the baseline's."""
    return random.Random(f"is_switched_outputs{instruction}0").choices([False, True], k=1)[0]


def _as_preference(row: _Output, judgment: Judgment) -> Judgment:
    """Converts to AlpacaEval's scale, on which 1 is a win for the baseline and 2 is a win for the model."""
    if (first_wins := judgment.value) is None:
        return judgment
    return replace(judgment, value=1 + first_wins if _is_swapped(row.instruction) else 2 - first_wins)


def _read_chatml(file: Path) -> Messages:
    text = read_template(file, "instruction", "output_1", "output_2")
    turns = re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text, re.S)
    if not turns:
        raise UserError(f"{file} is not in ChatML. Use the original file.")
    return [turn(role, content.strip()) for role, content in turns]


def _recorded_judgment(preference: float | None) -> Judgment:
    if preference is None or math.isnan(preference):
        return Judgment(None, "no preference")
    if preference == 0 or 1 <= preference <= 2:
        # Old files write a tie as 0.
        return Judgment(preference or 1.5, mode="recorded")
    return Judgment(None, "preference out of range")


def _win_rates(wins: np.ndarray) -> dict[str, Any]:
    return {
        "win_rate": 100 * wins.mean(),
        "standard_error": 100 * wins.std(ddof=1) / len(wins) ** 0.5 if len(wins) > 1 else None,
        "discrete_win_rate": 100 * (np.sign(wins - 0.5).mean() + 1) / 2,
        "n_wins": int((wins > 0.5).sum()),
        "n_wins_base": int((wins < 0.5).sum()),
        "n_draws": int((wins == 0.5).sum()),
        "n_total": len(wins),
    }


def _annotation(row: _Output, output: str, name: str, judge: str, judgment: Judgment) -> dict[str, Any]:
    reply = judgment.reply
    return {
        "instruction": row.instruction,
        "dataset": row.dataset,
        "output_1": row.output,
        "generator_1": row.generator,
        "output_2": output,
        "generator_2": name,
        "annotator": judge,
        "preference": judgment.value,
        "raw_completion": reply and {"text": reply.text, "top_logprobs": reply.top_logps},
        "failure": judgment.failure,
    }
