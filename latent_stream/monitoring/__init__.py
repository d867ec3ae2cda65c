"""Unattended monitoring: judge the new samples, tell someone, and only then learn from them.

`run.py` has the job. It calls `apply` and `fit`, and keeps what it must remember between runs in
`state.py`. The episodes and the data alarms themselves are found in `score_log/`.
"""
