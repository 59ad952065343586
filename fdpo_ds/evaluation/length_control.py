"""AlpacaEval 2's length-controlled win rate (Dubois et al., arXiv 2404.04475), without its cross-validated penalty."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import FiniteFloat
from scipy.optimize import minimize
from scipy.special import expit

from fdpo_ds.common.errors import UserError
from fdpo_ds.evaluation.benchmark_files import Number, Row, read_rows

_GAMED_WEIGHT = 0.1


class _GamedRow(Row):
    index: int
    std_delta_len: FiniteFloat
    instruction_difficulty: FiniteFloat
    not_gamed_baseline: bool
    preference: Number


@dataclass(frozen=True, eq=False)
class LengthControl:
    """A logistic regression of wins on the length difference and the instruction's difficulty.

    The "gamed" rows are the baseline's answers when told to be brief or wordy. They show what length alone is worth.
    """

    difficulty: np.ndarray
    gamed_features: np.ndarray
    gamed_wins: np.ndarray

    @classmethod
    def read(cls, file: Path, instructions: int) -> "LengthControl":
        rows = [row for _, row in read_rows(file, _GamedRow)]
        difficulty = {row.index: row.instruction_difficulty for row in reversed(rows)}
        if difficulty.keys() != set(range(instructions)):
            raise UserError(f"{file} must have each index from 0 to {instructions - 1}. Use the original file.")
        features = [(np.tanh(row.std_delta_len), row.instruction_difficulty, row.not_gamed_baseline) for row in rows]
        difficulties = np.array([difficulty[index] for index in range(instructions)])
        return cls(difficulties, np.array(features), np.array([row.preference for row in rows], float))

    def win_rate(self, wins: np.ndarray, length_gaps: np.ndarray) -> float:
        """The predicted win rate at equal lengths.

        Both arrays are in the baseline's order, with NaN where unknown. A gap is the baseline's length minus ours.
        """
        if not length_gaps.any() and (wins == 0.5).all():
            return 50.0
        lengths = np.tanh(length_gaps / (np.nanstd(length_gaps, ddof=1) or 1))
        own = np.column_stack([lengths, self.difficulty, np.ones(len(wins))])
        features, labels = np.vstack([self.gamed_features, own]), np.append(self.gamed_wins, wins)
        features, labels = features[~np.isnan(labels)], labels[~np.isnan(labels)]
        weights = np.where(features[:, 2], 1, _GAMED_WEIGHT)

        def loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            logits = features @ coefficients
            return weights @ (np.logaddexp(0, logits) - labels * logits), weights * (expit(logits) - labels) @ features

        _, of_difficulty, constant = minimize(loss_and_gradient, np.zeros(3), jac=True, method="BFGS").x
        return 100 * float(expit(of_difficulty * self.difficulty + constant).mean())
