# The TL;DR study of Pipano et al. (arXiv 2602.06788): Tables 1 to 3 and all figures. See docs/study.md.
# Nothing is judged unless the command names a judge.
config: tldr_llama3_8b.yaml
grid:
  divergence: [squaredpo, chipo, dpo]
  seed: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
evaluations:
  - {benchmark: validation, epochs: [1, 2, 4], dataset_test_split: validation}
  - {benchmark: validation, epochs: [1, 2, 4], dataset_test_split: validation, against: {divergence: dpo}}
  - {benchmark: alpaca_eval, epochs: [1]}
  - {benchmark: mt_bench, epochs: [1], temperature: 0.7}
