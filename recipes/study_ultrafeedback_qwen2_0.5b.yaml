# The UltraFeedback study of Pipano et al. (arXiv 2602.06788), which gives Table 3's second half. See docs/study.md.
# Nothing is judged unless the command names a judge.
config: ultrafeedback_qwen2_0.5b.yaml
grid:
  divergence: [squaredpo, chipo, dpo]
  seed: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
evaluations:
  - {benchmark: validation, epochs: [1, 2, 4]}
  - {benchmark: validation, epochs: [1, 2, 4], against: {divergence: dpo}}
