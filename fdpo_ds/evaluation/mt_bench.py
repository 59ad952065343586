"""MT-Bench's single-answer grading, by FastChat's protocol and in its file formats."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import hash_values
from fdpo_ds.data.messages import Messages, turn
from fdpo_ds.evaluation.answers import Answerer
from fdpo_ds.evaluation.benchmark import Benchmark, Outcome, cut_share, json_lines, recorded_answer, sample
from fdpo_ds.evaluation.benchmark_files import BenchmarkFiles, Number, Pinned, Row, read_rows
from fdpo_ds.evaluation.candidates import Candidate
from fdpo_ds.evaluation.settings import MtBenchSettings
from fdpo_ds.judging.judge import Judge, check_failures
from fdpo_ds.judging.prompts import filled
from fdpo_ds.judging.verdicts import Judgment, mark

log = logging.getLogger(__name__)

_REPOSITORY = "https://raw.githubusercontent.com/lm-sys/FastChat/0e6d3e4beaab66f4d3f93db72541a4abab8af28d"
QUESTIONS, REFERENCES, PROMPTS = (
    Pinned(name, f"{_REPOSITORY}/fastchat/llm_judge/data/{name}", sha256)
    for name, sha256 in {
        "mt_bench/question.jsonl": "119565adbab82227089cefdb44c8d7e2cf04dc0a0ec233634c82e7d4e2a944f7",
        "mt_bench/reference_answer/gpt-4.jsonl": "f957a5bc977badb66885ec970e6cd08527845780313f0995764260e5777b9b3f",
        "judge_prompts.jsonl": "fd283293406d024f44c174b094ef48031d0687a4682fd3a56b29b138f80281b6",
    }.items()
)
_MAX_NEW_TOKENS = 1024
_FASTCHAT_TEMPERATURES = {"writing": 0.7, "roleplay": 0.7, "stem": 0.1, "humanities": 0.1}
_BY_CATEGORY = "by category"
_WITH_REFERENCE = ("math", "reasoning", "coding")
_FAILED_SCORE = -1

Turns = tuple[str, str]


class _Question(Row):
    question_id: int
    category: str
    turns: Turns

    def template_name(self, number: int) -> str:
        return f"single{'-math' * (self.category in _WITH_REFERENCE)}-v1{'-multi-turn' * (number == 2)}"


class _Choice(Row):
    turns: Turns


class _Answer(Row):
    question_id: int
    choices: list[_Choice] = Field(min_length=1)
    model_id: str | None = None


class _Template(Row):
    name: str
    system_prompt: str
    prompt_template: str


class _Graded(Row):
    question_id: int
    model: str
    judge: tuple[str, str]
    turn: int = Field(ge=1, le=2)
    score: Number


class MtBench(Benchmark):
    def __init__(
        self, settings: MtBenchSettings, candidates: list[Candidate], answerer: Answerer, judge: Judge | None
    ) -> None:
        super().__init__(answerer, judge)
        self._settings, self._candidates = settings, candidates
        self._files = BenchmarkFiles(settings.data_dir, settings.cache_dir)
        questions = [row for _, row in read_rows(self._files.get(QUESTIONS), _Question)]
        self._known = {question.question_id for question in questions}
        self._questions = [questions[index] for index in sample(len(questions), settings.max_prompts, settings.seed)]
        self._items = [(question, number) for number in (1, 2) for question in self._questions]
        self._answers = self._read_answers(settings.answers, self._questions) if settings.answers else {}
        if judge:
            graded = [question for question in self._questions if question.category in _WITH_REFERENCE]
            self._references = next(iter(self._read_answers(self._files.get(REFERENCES), graded).values()))
            file = self._files.get(PROMPTS)
            self._templates = {row.name: row for _, row in read_rows(file, _Template)}
            if missing := {question.template_name(number) for question, number in self._items} - self._templates.keys():
                raise UserError(f"{file} lacks the prompt {min(missing)}. Use the original file.")
        self._recorded = list(self._from_judgments(settings.judgments)) if settings.judgments else []
        self.models = len(candidates or self._answers or self._recorded)
        self.most_calls = self.models * len(self._items)

    def outcomes(self) -> Iterator[Outcome]:
        yield from self._recorded
        for name, answers in self._answers.items():
            turns = [answers[one.question_id] for one in self._questions]
            yield self._judged(
                Candidate(name, name), [(recorded_answer(a), recorded_answer(b)) for a, b in turns], {}, {}
            )
        yield from map(self._converse, self._candidates)

    def _converse(self, candidate: Candidate) -> Outcome:
        sampling, fixed = self.answerer.protocol(_MAX_NEW_TOKENS, _BY_CATEGORY), self._settings.temperature
        temperatures = [
            _FASTCHAT_TEMPERATURES.get(question.category, 0) if fixed is None else fixed for question in self._questions
        ]
        chats: list[Messages] = [[] for _ in self._questions]
        replies = []
        for number in (0, 1):
            chats = [[*chat, turn("user", one.turns[number])] for chat, one in zip(chats, self._questions, strict=True)]
            new = self.answerer.answer(candidate, chats, temperatures, sampling["max_new_tokens"])
            chats = [[*chat, turn("assistant", reply.text)] for chat, reply in zip(chats, new, strict=True)]
            replies += new
        answers = [(chat[1]["content"], chat[3]["content"]) for chat in chats]
        return self._judged(
            candidate, answers, self.answerer.protocol(_MAX_NEW_TOKENS, _BY_CATEGORY), cut_share(replies)
        )

    def _judged(
        self, candidate: Candidate, answers: list[Turns], protocol: dict[str, Any], metrics: dict[str, Any]
    ) -> Outcome:
        metrics = metrics | {"avg_length": np.mean([len(text) for turns in answers for text in turns])}
        rows = (
            {
                "question_id": question.question_id,
                "answer_id": hash_values(candidate.name, question.question_id, turns),
                "model_id": candidate.name,
                "choices": [{"index": 0, "turns": turns}],
            }
            for question, turns in zip(self._questions, answers, strict=True)
        )
        files = {"model_answer.jsonl": json_lines(rows)}
        if not self.judge:
            return self._outcome(candidate, [], protocol, metrics, files)
        prompts = [self._prompt(*item, turns) for item, turns in zip(self._items, 2 * answers, strict=True)]
        judgments = self.judge.grade(prompts)
        files["model_judgment.jsonl"] = json_lines(
            {
                "question_id": question.question_id,
                "model": candidate.name,
                "judge": [self.judge.name, question.template_name(number)],
                "user_prompt": prompt[-1]["content"],
                "judgment": judgment.reply and judgment.reply.text,
                "score": judgment.value or _FAILED_SCORE,
                "turn": number,
                "tstamp": judgment.reply and judgment.reply.created,
                "failure": judgment.failure,
            }
            for (question, number), prompt, judgment in zip(self._items, prompts, judgments, strict=True)
        )
        return self._outcome(candidate, judgments, protocol | self.judge.protocol(judgments), metrics, files)

    def _prompt(self, question: _Question, number: int, answers: Turns) -> Messages:
        template = self._templates[question.template_name(number)]
        sides = {"question": question.turns, "answer": answers}
        sides |= {"ref_answer": self._references[question.question_id]} if question.category in _WITH_REFERENCE else {}
        texts = {f"{side}_{place}": text for side, turns in sides.items() for place, text in enumerate(turns, 1)}
        messages = [turn("system", template.system_prompt), turn("user", template.prompt_template)]
        return filled(messages, question=question.turns[0], answer=answers[0], **texts)

    def _read_answers(self, file: Path, needed: list[_Question]) -> dict[str, dict[int, Turns]]:
        """As in FastChat, a question's last answer counts, and of that the first choice."""
        models: dict[str, dict[int, Turns]] = {}
        for _, row in read_rows(file, _Answer):
            models.setdefault(row.model_id or file.name, {})[row.question_id] = row.choices[0].turns
        for name, answers in models.items():
            if missing := [one.question_id for one in needed if one.question_id not in answers]:
                raise UserError(f"{file} lacks {len(missing)} answers of {name}, such as to question {missing[0]}.")
        return models

    def _from_judgments(self, file: Path) -> Iterator[Outcome]:
        rows: dict[tuple[str, str], dict[tuple[int, int], list[Judgment]]] = {}
        for place, row in read_rows(file, _Graded):
            if row.question_id not in self._known:
                raise UserError(f"{place}: MT-Bench has no question {row.question_id}.")
            has_failed = row.score is None or row.score == _FAILED_SCORE
            judgment = Judgment(None, "no mark") if has_failed else mark(row.score or 0, "recorded")
            rows.setdefault((row.model, row.judge[0]), {}).setdefault((row.question_id, row.turn), []).append(judgment)
        for (name, judge), tries in rows.items():
            own = [tries.get((one.question_id, number), [Judgment(None, "missing")]) for one, number in self._items]
            # FastChat appends reruns, and would count them twice.
            judgments = [next((one for one in reversed(same) if not one.failure), same[-1]) for same in own]
            if repeats := sum(len(same) - 1 for same in own):
                log.info("%s: %d rows are reruns. Each turn's last usable mark counts.", name, repeats)
            check_failures(judgments, len(own), self._settings.max_failed_share, f"of {name} in {file}")
            protocol = {"judge": judge, "judge_mode": "recorded"}
            yield self._outcome(Candidate(name, name), judgments, protocol, {"reruns": repeats}, {})

    def _outcome(
        self,
        candidate: Candidate,
        judgments: list[Judgment],
        protocol: dict[str, Any],
        metrics: dict[str, Any],
        files: dict[str, str],
    ) -> Outcome:
        marks: dict[str, list[float]] = {}
        for (question, number), judgment in zip(self._items, judgments, strict=False):
            if judgment.value is not None:
                for name in ("score", f"turn_{number}", f"category/{question.category}"):
                    marks.setdefault(name, []).append(judgment.value)
        protocol = protocol | {"prompts": len(self._questions), "altered_files": self._files.altered}
        return Outcome(
            candidate, protocol, {name: np.mean(own) for name, own in marks.items()} | metrics, judgments, files
        )
