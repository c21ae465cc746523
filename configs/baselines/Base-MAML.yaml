# Laid over a Stage II config.
MODEL:
  META_ARCHITECTURE: MAML
  ONCE:
    CODE_SOURCE: learned
    FREEZE_EXTRACTOR: false
    EXTRA:
      MAML_INNER_STEPS: 3  # The task's support images are divided among them.
      MAML_INNER_RATE: 0.0003
DATASETS:
  TEST: ()  # tools/run_protocol.py evaluates it.
