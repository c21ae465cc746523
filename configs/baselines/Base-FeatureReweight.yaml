# Laid over a Stage II config.
MODEL:
  ONCE:
    CODE_SOURCE: reweighting
    FREEZE_EXTRACTOR: false
DATASETS:
  TEST: ()  # tools/run_protocol.py evaluates it.
