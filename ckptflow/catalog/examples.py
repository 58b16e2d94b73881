"""Questions to start from, shown by `ckptflow query`."""

EXAMPLES = {
    "Where would each run resume?": "SELECT run, latest_step, latest_name FROM runs",
    "Which runs lost the most time?": (
        "SELECT run, down_hours, redone_hours, useful_share FROM runs "
        "ORDER BY down_hours + redone_hours DESC"
    ),
    "What is not yet safe?": "SELECT run, bytes_not_safe FROM runs WHERE not_safe > 0",
    "What is wrong now?": (
        "SELECT run, kind, name, message FROM findings "
        "WHERE severity = 'error' AND resolved_at IS NULL"
    ),
    "Which checkpoint has the lowest loss?": (
        "SELECT run, arg_min(name, value) AS name, min(value) AS loss "
        "FROM metrics WHERE metric = 'eval_loss' GROUP BY run"
    ),
}
