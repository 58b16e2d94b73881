-- The steps behind the views runs, attempts, pauses and restarts; each view selects from its namesake.
-- docs/monitoring.md states the method.
WITH
_rows AS (
    SELECT
        run, series, name, version, step, step_kind, attempt, sequence, status, is_latest,
        on_disk, size_bytes, stored_bytes, expired_at, damaged, start_id, health, from_parent,
        coalesce(family, series) AS track,  -- the ranks of one save share it
        status IN ('complete', 'listed') AS is_save,
        archive_uri IS NOT NULL AND NOT damaged AS is_safe,
        CASE WHEN time_source IN ('recorded', 'mtime') THEN saved_at END AS saved_at
    FROM checkpoints
),
_saves AS (
    SELECT
        run, series, track, version, step, attempt, sequence, saved_at, start_id, health,
        from_parent,
        lag(saved_at) OVER in_attempt AS previous_at,
        epoch(saved_at) - epoch(previous_at) AS seconds,
        step - lag(step) OVER in_attempt AS stride
    FROM _rows
    WHERE is_save AND step IS NOT NULL
    WINDOW in_attempt AS (PARTITION BY run, series, attempt ORDER BY sequence)
),
_series AS (
    SELECT
        run, series,
        count(step) AS numbered,
        bool_or(is_latest) AS has_latest,
        mode(step_kind) AS step_kind,
        -- By order, not by value: one wrong timestamp must not stretch the run.
        arg_min(saved_at, sequence) AS first_at,
        arg_max(saved_at, sequence) AS last_at
    FROM _rows
    WHERE is_save
    GROUP BY run, series
),
-- One series stands for the run, so that ranks and parallel series do not count twice.
_main AS (
    SELECT run, series, step_kind
    FROM _series
    QUALIFY row_number() OVER (
        PARTITION BY run ORDER BY numbered DESC, has_latest DESC, series
    ) = 1
),

_gaps AS (
    SELECT
        s.run, s.series, s.track, s.attempt, s.step, f.name, f.version, f.lost_seconds,
        s.saved_at AS ended_at,
        coalesce(s.previous_at, s.saved_at - to_seconds(f.lost_seconds)) AS started_at
    -- An acknowledged pause still took its time.
    FROM findings f
    JOIN _saves s ON s.run = f.run AND s.version = f.version
    WHERE f.kind = 'timestamp_gap' AND (f.resolved_at IS NULL OR f.resolved_at = f.acknowledged_at)
        AND f.lost_seconds IS NOT NULL AND s.saved_at IS NOT NULL
),
_gap_starts AS (
    SELECT *, coalesce(started_at >= max(ended_at) OVER earlier, true) AS is_new
    FROM _gaps
    WINDOW earlier AS (
        PARTITION BY run ORDER BY started_at, ended_at, version
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
),
_overlaps AS (
    SELECT *, sum(is_new::INTEGER) OVER (
        PARTITION BY run ORDER BY started_at, ended_at, version
    ) AS overlap
    FROM _gap_starts
),
-- Where the gaps of several series overlap, those of the series that lost the most count.
_pauses AS (
    SELECT run, series, attempt, name, version, step, started_at, ended_at, lost_seconds
    FROM (
        SELECT *, sum(lost_seconds) OVER (PARTITION BY run, overlap, series) AS series_lost
        FROM _overlaps
    )
    QUALIFY rank() OVER (PARTITION BY run, overlap ORDER BY series_lost DESC, series) = 1
    ORDER BY run, ended_at
),

_main_saves AS (
    SELECT s.*, g.lost_seconds
    FROM _saves s
    JOIN _main m ON m.run = s.run AND m.series = s.series
    -- By track and step, since a pause is on record for only one of the ranks.
    LEFT JOIN (
        SELECT run, track, attempt, step, max(lost_seconds) AS lost_seconds FROM _gaps GROUP BY ALL
    ) g ON g.run = s.run AND g.track = s.track AND g.attempt = s.attempt AND g.step = s.step
        AND s.stride > 0
),
_stretches AS (
    SELECT
        run, series, attempt,
        count(*) AS saves,
        min(step) AS first_step,
        max(step) AS last_step,
        max(step) FILTER (health IS DISTINCT FROM 'bad') AS sound_step,
        max(step) FILTER (from_parent) AS parents_step,
        arg_min(saved_at, sequence) AS first_saved_at,
        arg_max(saved_at, sequence) AS last_saved_at,
        count(seconds) AS timed_intervals,
        median(seconds) FILTER (seconds > 0) AS cadence_seconds,
        quantile_disc(stride, 0.5) FILTER (stride > 0) AS stride,
        median((seconds - coalesce(lost_seconds, 0)) / stride)
            FILTER (seconds > 0 AND stride > 0) AS pace,
        count(lost_seconds) AS pauses,
        coalesce(sum(lost_seconds), 0) AS lost_seconds
    FROM _main_saves
    GROUP BY run, series, attempt
),
-- Starts have figures only in a run with a recorded launch.
_recorded AS (
    SELECT
        run, attempt,
        sum(discarded_steps)::BIGINT AS thrown_steps,
        -- A job that saved below its parent has ignored it.
        first(if(inferred OR parent_step > step, NULL, parent_step) ORDER BY number) AS given_step
    FROM starts
    JOIN (
        SELECT run, start_id, min(attempt) AS attempt, min(step) AS step
        FROM _main_saves GROUP BY ALL
    ) USING (run, start_id)
    GROUP BY run, attempt
),
-- Without a record, an attempt began one stride before its first save.
_begun AS (
    SELECT
        *,
        coalesce(given_step, greatest(
            first_step - coalesce(stride, lag(stride IGNORE NULLS) OVER in_run, 0), 0
        )) AS start_step,
        (epoch(first_saved_at) - epoch(lag(last_saved_at) OVER in_run)) / 3600 AS restart_hours
    FROM _stretches
    LEFT JOIN _recorded USING (run, attempt)
    WINDOW in_run AS (PARTITION BY run ORDER BY attempt)
),
-- And its steps beyond the start of any later attempt were thrown away, like those of the bad saves
-- that it ends in. The first attempt answers for the steps from before the history began, too,
-- but not for those of the run that it was forked from.
_kept AS (
    SELECT *, coalesce(last_step - thrown_steps, least(last_step, greatest(
        CASE WHEN attempt > 1 THEN start_step ELSE 0 END,
        parents_step,
        least(min(start_step) OVER later, coalesce(sound_step, start_step))
    ))) AS kept_step
    FROM _begun
    WINDOW later AS (
        PARTITION BY run ORDER BY attempt ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING
    )
),
_discarded AS (
    SELECT
        s.run, s.attempt,
        sum(
            greatest(s.seconds - coalesce(s.lost_seconds, 0), 0)
            * least((s.step - k.kept_step) / s.stride, 1)
        ) AS seconds
    FROM _main_saves s
    JOIN _kept k ON k.run = s.run AND k.attempt = s.attempt
    WHERE s.step > k.kept_step AND s.stride > 0 AND s.seconds IS NOT NULL
    GROUP BY s.run, s.attempt
),
_usual AS (
    SELECT
        run,
        median((seconds - coalesce(lost_seconds, 0)) / stride) AS pace,
        quantile_disc(stride, 0.5) AS stride
    FROM _main_saves
    WHERE seconds > 0 AND stride > 0
    GROUP BY run
),
-- The intervals that cross a reset, or end in the step that they began with.
_crossings AS (
    SELECT
        run, series, attempt, version, step,
        lag(saved_at) OVER in_run AS started_at,
        saved_at AS ended_at,
        greatest(epoch(ended_at) - epoch(started_at), 0) AS seconds,
        lag(step) OVER in_run AS step_before,
        attempt != lag(attempt) OVER in_run AS is_reset
    FROM _main_saves
    WHERE saved_at IS NOT NULL
    WINDOW in_run AS (PARTITION BY run ORDER BY sequence)
    QUALIFY is_reset OR step = step_before
),
-- Part of such an interval went into the steps up to the save that ends it.
_restart_work AS (
    SELECT
        c.*,
        if(is_reset, step - least(k.start_step, step_before), coalesce(k.stride, u.stride))
            AS steps,
        steps * coalesce(if(k.timed_intervals > 1, k.pace, NULL), u.pace) AS usual_seconds,
        if(usual_seconds IS NULL, NULL, least(usual_seconds, seconds)) AS work_seconds,
        if(is_reset, least(greatest(step - k.kept_step, 0) / greatest(steps, 1), 1), 1)
            AS redone_share
    FROM _crossings c
    JOIN _kept k USING (run, attempt)
    LEFT JOIN _usual u USING (run)
    -- Trainers also save a step twice with no restart between.
    WHERE is_reset OR seconds > 3 * usual_seconds
),
-- A series whose step did not go back has the same outage on record as a pause.
_restart_pauses AS (
    SELECT r.run, r.version, sum(least(
        p.lost_seconds,
        epoch(least(p.ended_at, r.ended_at)) - epoch(greatest(p.started_at, r.started_at))
    )) AS paused_seconds
    FROM _restart_work r
    JOIN (FROM _pauses ANTI JOIN _main USING (run, series)) p
        ON p.run = r.run AND p.started_at < r.ended_at AND r.started_at < p.ended_at
    WHERE r.seconds > 0
    GROUP BY r.run, r.version
),
_restarts AS (
    SELECT
        run, series, attempt, version, step, started_at, ended_at,
        seconds - work_seconds - least(coalesce(paused_seconds, 0), seconds - work_seconds)
            AS down_seconds,
        work_seconds * redone_share AS redone_seconds
    FROM _restart_work
    LEFT JOIN _restart_pauses USING (run, version)
    ORDER BY run, ended_at
),
_restarted AS (
    SELECT
        run, attempt,
        sum(down_seconds) / 3600 AS down,
        sum(redone_seconds) / 3600 AS redone
    FROM _restarts
    GROUP BY run, attempt
),
_attempts AS (
    SELECT
        k.run, k.attempt, series, saves, start_step, first_step, last_step,
        first_saved_at, last_saved_at, cadence_seconds,
        CASE WHEN timed_intervals > 0
            THEN (epoch(last_saved_at) - epoch(first_saved_at)) / 3600 END AS elapsed_hours,
        -- A pause shows only against another interval.
        CASE WHEN timed_intervals > 1 THEN pauses END AS pauses,
        CASE WHEN timed_intervals > 1 THEN lost_seconds / 3600 END AS lost_hours,
        restart_hours,
        last_step - kept_step AS discarded_steps,
        CASE WHEN last_step = kept_step THEN 0 ELSE d.seconds / 3600 END AS discarded_hours,
        coalesce(lost_hours + r.down, lost_hours, r.down) AS down_hours,
        coalesce(discarded_hours + r.redone, discarded_hours, r.redone) AS redone_hours
    FROM _kept k
    LEFT JOIN _discarded d ON d.run = k.run AND d.attempt = k.attempt
    LEFT JOIN _restarted r ON r.run = k.run AND r.attempt = k.attempt
    ORDER BY k.run, k.attempt
),

_holdings AS (
    SELECT
        run,
        min(name) FILTER (is_latest) AS latest_name,
        max(step) FILTER (is_latest) AS latest_step,
        count(*) AS checkpoints,
        count(*) FILTER (on_disk) AS on_disk,
        count(*) FILTER (is_safe) AS archived,
        count(*) FILTER (is_exposed) AS not_safe,
        coalesce(sum(size_bytes) FILTER (on_disk), 0)::BIGINT AS bytes_on_disk,
        coalesce(sum(size_bytes) FILTER (is_safe), 0)::BIGINT AS bytes_archived,
        coalesce(sum(stored_bytes), 0)::BIGINT AS bytes_stored,
        coalesce(sum(size_bytes) FILTER (is_exposed), 0)::BIGINT AS bytes_not_safe
    FROM (
        SELECT *, status = 'complete' AND NOT is_safe AND (on_disk OR damaged)
            AND expired_at IS NULL AS is_exposed
        FROM _rows
    )
    GROUP BY run
),
_open AS (
    SELECT
        run,
        count(*) AS findings,
        count(*) FILTER (severity = 'error') AS errors,
        count(*) FILTER (severity = 'warning') AS warnings,
        bool_or(kind = 'stalled') AS stalled,
        bool_or(kind = 'rolled_back') AS rolled_back
    FROM findings
    WHERE resolved_at IS NULL
    GROUP BY run
),
_spans AS (
    SELECT run, min(first_at) AS first_saved_at, max(last_at) AS last_saved_at,
        (epoch(max(last_at)) - epoch(min(first_at))) / 3600 AS hours
    FROM _series
    GROUP BY run
),
_recent AS (
    SELECT run, list_median(arg_max(seconds, sequence, 5)) AS cadence_seconds
    FROM _main_saves
    WHERE seconds > 0
    GROUP BY run
),
_totals AS (
    SELECT
        run,
        count(*) AS attempts,
        count(lost_hours) > 0 AS is_timed,
        sum(discarded_steps)::BIGINT AS discarded_steps,
        sum(discarded_hours) FILTER (discarded_steps > 0) AS discarded_hours,
        sum(redone_hours) FILTER (discarded_steps > 0 OR redone_hours > 0) AS redone_hours
    FROM _attempts
    GROUP BY run
),
_paused AS (
    SELECT run, count(*) AS pauses, sum(lost_seconds) / 3600 AS hours FROM _pauses GROUP BY run
),
_down AS (SELECT run, sum(down) AS hours FROM _restarted GROUP BY run),
_spent AS (
    SELECT
        run,
        sum(discarded_steps)::BIGINT AS steps,
        sum(training_seconds) / 3600 AS training,
        sum(redone_seconds) / 3600 AS redone,
        sum(waiting_seconds) / 3600 AS waiting,
        sum(resuming_seconds) / 3600 AS resuming,
        sum(paused_seconds) / 3600 AS paused,
        waiting + resuming + paused AS down,
        training + redone + down AS whole,
        arg_max("user", number) AS "user",
        arg_max({'run': parent_run, 'name': parent_name, 'step': parent_step}, number)
            FILTER (parent_run != run) AS parent
    FROM starts
    GROUP BY run
),
_runs AS (
    SELECT
        run, latest_name, latest_step,
        _main.step_kind,
        _main.series AS main_series,
        first_saved_at, last_saved_at, cadence_seconds,
        coalesce(_totals.attempts, 1) AS attempts,
        coalesce(_holdings.checkpoints, 0) AS checkpoints,
        coalesce(_holdings.on_disk, 0) AS on_disk,
        coalesce(_holdings.archived, 0) AS archived,
        coalesce(_holdings.not_safe, 0) AS not_safe,
        coalesce(_holdings.bytes_on_disk, 0) AS bytes_on_disk,
        coalesce(_holdings.bytes_archived, 0) AS bytes_archived,
        coalesce(_holdings.bytes_not_safe, 0) AS bytes_not_safe,
        coalesce(_open.findings, 0) AS open_findings,
        coalesce(_open.errors, 0) AS open_errors,
        coalesce(_open.warnings, 0) AS open_warnings,
        coalesce(_open.stalled, false) AS stalled,
        coalesce(_open.rolled_back, false) AS rolled_back,
        nullif(greatest(coalesce(_spent.whole, _spans.hours), 0), 0) AS elapsed_hours,
        coalesce(_paused.pauses, CASE WHEN is_timed THEN 0 END) AS pauses,
        coalesce(_paused.hours, CASE WHEN is_timed THEN 0 END) AS lost_hours,
        CASE WHEN lost_hours > elapsed_hours THEN 0 ELSE 1 - lost_hours / elapsed_hours END
            AS goodput,
        coalesce(_spent.steps, _totals.discarded_steps, 0) AS discarded_steps,
        CASE WHEN _totals.discarded_steps > 0 THEN _totals.discarded_hours ELSE 0 END
            AS discarded_hours,
        coalesce(_spent.down, lost_hours + _down.hours, lost_hours, _down.hours) AS down_hours,
        coalesce(_spent.redone, _totals.redone_hours, if(_totals.discarded_steps > 0, NULL, 0))
            AS redone_hours,
        CASE WHEN down_hours IS NOT NULL AND elapsed_hours IS NOT NULL THEN
            greatest(1 - (down_hours + coalesce(_spent.redone, _totals.redone_hours, 0))
                / elapsed_hours, 0)
        END AS useful_share,
        coalesce(_holdings.bytes_stored, 0) AS bytes_stored,
        _spent.training AS training_hours,
        _spent.waiting AS waiting_hours,
        _spent.resuming AS resuming_hours,
        _spent.paused AS paused_hours,
        _spent."user",
        _spent.parent.run AS parent_run,
        _spent.parent.name AS parent_name,
        _spent.parent.step AS parent_step
    -- A run can have a start or a finding, such as a bad state file, and no checkpoint.
    FROM (SELECT run FROM _holdings UNION SELECT run FROM _open UNION SELECT run FROM _spent)
    LEFT JOIN _holdings USING (run)
    LEFT JOIN _open USING (run)
    LEFT JOIN _main USING (run)
    LEFT JOIN _spans USING (run)
    LEFT JOIN _recent USING (run)
    LEFT JOIN _totals USING (run)
    LEFT JOIN _paused USING (run)
    LEFT JOIN _down USING (run)
    LEFT JOIN _spent USING (run)
    ORDER BY run
)
