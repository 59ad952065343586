"""AlpacaEval 2, by the original's protocol and in its file formats."""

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
from fdpo_ds.evaluation.answers import Answerer
from fdpo_ds.evaluation.benchmark import Benchmark, Outcome, cut_share, recorded_answer, sample
from fdpo_ds.evaluation.benchmark_files import BenchmarkFiles, Number, Pinned, Row, read_rows, read_template
from fdpo_ds.evaluation.candidates import Candidate
from fdpo_ds.evaluation.length_control import LengthControl
from fdpo_ds.evaluation.settings import AlpacaEvalSettings
from fdpo_ds.judging.judge import Judge, check_failures
from fdpo_ds.judging.prompts import filled
from fdpo_ds.judging.verdicts import Judgment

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
_MAX_NEW_TOKENS = 2048
_TIE = Judgment(1.5)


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

    def __init__(
        self, settings: AlpacaEvalSettings, candidates: list[Candidate], answerer: Answerer, judge: Judge | None
    ) -> None:
        super().__init__(answerer, judge)
        self._settings, self._candidates = settings, candidates
        self._files = BenchmarkFiles(settings.data_dir, settings.cache_dir)
        self._baseline = [row for _, row in read_rows(self._files.get(BASELINE), _Output)]
        self._chosen = sample(len(self._baseline), settings.max_prompts, settings.seed)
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
        self.models = len(candidates or self._recorded)
        self.most_calls = self.models * len(self._chosen)

    def outcomes(self) -> Iterator[Outcome]:
        for name, rows in self._recorded.items():
            candidate = Candidate(name, name)
            if self._settings.annotations:
                yield self._from_annotations(candidate, rows)
            else:
                yield self._judged(candidate, [recorded_answer(rows[index].output) for index in self._chosen], {}, {})
        sampling = self.answerer.protocol(_MAX_NEW_TOKENS)
        prompts = [[turn("user", self._baseline[index].instruction)] for index in self._chosen]
        for candidate in self._candidates:
            temperatures = [sampling["temperature"]] * len(prompts)
            replies = self.answerer.answer(candidate, prompts, temperatures, sampling["max_new_tokens"])
            protocol = self.answerer.protocol(_MAX_NEW_TOKENS)
            yield self._judged(candidate, [reply.text for reply in replies], protocol, cut_share(replies))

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

    def _judged(
        self, candidate: Candidate, outputs: list[str], protocol: dict[str, Any], metrics: dict[str, Any]
    ) -> Outcome:
        if not self.judge:
            return self._outcome(candidate, outputs, [], protocol, metrics)
        baseline = [self._baseline[index] for index in self._chosen]
        prompts = {}
        for position, (row, output) in enumerate(zip(baseline, outputs, strict=True)):
            if output != row.output:
                first, second = (output, row.output) if _is_swapped(row.instruction) else (row.output, output)
                prompts[position] = filled(self._template, instruction=row.instruction, output_1=first, output_2=second)
        judgments = [_TIE] * len(outputs)
        for position, judgment in zip(prompts, self.judge.choose(list(prompts.values()), ("m", "M"), 1), strict=True):
            if (first_wins := judgment.value) is not None:
                is_swapped = _is_swapped(baseline[position].instruction)
                judgment = replace(judgment, value=1 + first_wins if is_swapped else 2 - first_wins)
            judgments[position] = judgment
        return self._outcome(candidate, outputs, judgments, protocol | self.judge.protocol(judgments), metrics)

    def _from_annotations(self, candidate: Candidate, rows: dict[int, _Annotation]) -> Outcome:
        file, own = self._settings.annotations, [rows.get(index) for index in self._chosen]
        judgments = [_recorded_judgment(row.preference) if row else Judgment(None, "missing") for row in own]
        check_failures(judgments, len(own), self._settings.max_failed_share, f"of {candidate.name} in {file}")
        annotators = sorted({row.annotator for row in rows.values() if row.annotator}) or ["unnamed"]
        if len(annotators) > 1:
            raise UserError(f"{file} mixes the judges {' and '.join(annotators)} for {candidate.name}. Keep one.")
        protocol = {"judge": annotators[0], "judge_mode": "recorded"}
        return self._outcome(candidate, [row.output_2 if row else None for row in own], judgments, protocol, {})

    def _outcome(
        self,
        candidate: Candidate,
        outputs: Sequence[str | None],
        judgments: list[Judgment],
        protocol: dict[str, Any],
        metrics: dict[str, Any],
    ) -> Outcome:
        baseline = [self._baseline[index] for index in self._chosen]
        answered = [(position, output) for position, output in enumerate(outputs) if output is not None]
        metrics = metrics | {"avg_length": int(np.mean([len(output) for _, output in answered]))}
        rows = [baseline[i].model_dump() | {"output": output, "generator": candidate.name} for i, output in answered]
        files = {"model_outputs.json": json.dumps(rows, indent=2)}
        if judgments:
            wins = np.array([judgment.value for judgment in judgments], float) - 1
            metrics = _win_rates(wins[~np.isnan(wins)]) | metrics
            metrics["length_controlled_winrate"] = None
            if self._control:
                gaps = np.full(len(baseline), np.nan)
                for position, output in answered:
                    gaps[position] = len(baseline[position].output) - len(output)
                metrics["length_controlled_winrate"] = self._control.win_rate(wins, gaps)
            rows = [_annotation(baseline[i], output, candidate.name, protocol, judgments[i]) for i, output in answered]
            files["annotations.json"] = json.dumps(rows, indent=2)
        protocol = protocol | {"prompts": len(baseline), "altered_files": self._files.altered}
        return Outcome(candidate, protocol, metrics, judgments, files)


def _normal(text: str) -> str:
    """For joining: editors and spreadsheets change white space."""
    return " ".join(text.split())


def _is_swapped(instruction: str) -> bool:
    """The original's coin, which decides which answer the judge reads first."""
    return random.Random(f"is_switched_outputs{instruction}0").choices([False, True], k=1)[0]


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


def _annotation(row: _Output, output: str, name: str, protocol: dict[str, Any], judgment: Judgment) -> dict[str, Any]:
    reply = judgment.reply
    return {
        "instruction": row.instruction,
        "dataset": row.dataset,
        "output_1": row.output,
        "generator_1": row.generator,
        "output_2": output,
        "generator_2": name,
        "annotator": protocol["judge"],
        "preference": judgment.value,
        "raw_completion": reply and {"text": reply.text, "top_logprobs": reply.top_logps},
        "failure": judgment.failure,
    }
