-- Only a sample of the saves is read from `tensors`, and only a picture's cells leave the database.

-- The series with the most saves, on all its ranks. Its saves are numbered from 0.
CREATE TABLE _saves AS
WITH _own AS (
    SELECT
        run, series, version, name, step, attempt, sequence,
        coalesce(family, series) AS track,
        parameter_norm IS NOT NULL AS is_finite
    FROM checkpoints
    SEMI JOIN (SELECT DISTINCT run, version FROM tensors) USING (run, version)
    WHERE parameter_count > 0 AND run IN (SELECT unnest({runs}))
    QUALIFY row_number() OVER (
        PARTITION BY run, series, attempt, coalesce(step, sequence) ORDER BY sequence DESC
    ) = 1
),
_main AS (
    SELECT run, track FROM _own GROUP BY run, track
    QUALIFY row_number() OVER (PARTITION BY run ORDER BY count(*) DESC, track) = 1
)
SELECT
    *, dense_rank() OVER (PARTITION BY run ORDER BY attempt, coalesce(step, sequence)) - 1 AS save
FROM _own JOIN _main USING (run, track);

-- Evenly spread, with the last finite save and those around the first one that is not.
CREATE TABLE _columns AS
WITH _whole AS (
    SELECT run, save, min(name) AS name, min(step) AS step, bool_and(is_finite) AS is_finite
    FROM _saves GROUP BY run, save
),
_marked AS (
    SELECT
        *,
        max(save) OVER in_run AS last,
        -- A model may have had infinite values all along.
        coalesce(max(save) FILTER (is_finite) OVER in_run, last) AS last_finite,
        min(save) FILTER (NOT is_finite) OVER in_run AS first_sick
    FROM _whole
    WINDOW in_run AS (PARTITION BY run)
)
SELECT
    run, save, name, step, last + 1 AS saves, save = last_finite AS is_compared,
    row_number() OVER (PARTITION BY run ORDER BY save) - 1 AS place
FROM _marked
WHERE save IN (0, last_finite) OR save BETWEEN first_sick - 5 AND first_sick
    OR save * {columns} // last != (save - 1) * {columns} // last
ORDER BY run, save;

-- A save that no pass has cataloged may be in `tensors` twice.
CREATE VIEW _figures AS
SELECT DISTINCT
    run, series, place, is_compared, layer, tensor, least(norm, 1e150) AS norm, nonfinite
FROM tensors
JOIN (
    SELECT run, version, series, place, is_compared FROM _saves JOIN _columns USING (run, save)
) USING (run, version)
WHERE kind = 'parameter';

CREATE TABLE _norms AS
SELECT
    run, series, layer, place, is_compared, norm,
    ln(greatest(norm, 1e-150) / greatest(first(norm) OVER in_time, 1e-150)) AS growth,
    nonfinite > first(nonfinite) OVER in_time AS is_sick,
    -- So that layer 2 comes before layer 10.
    regexp_replace(regexp_replace(layer, '\d+', '000000\0', 'g'), '0*(\d{{7}})', '\1', 'g') AS turn
FROM (
    SELECT run, series, layer, place, is_compared,
        sqrt(sum(norm * norm)) AS norm, sum(nonfinite) AS nonfinite
    FROM _figures GROUP BY ALL
)
WINDOW in_time AS (PARTITION BY run, series, layer ORDER BY place);

-- As `diff` ranks them: by tensor, and by the absolute change.
CREATE TABLE _moved AS
SELECT run, layer, tensor, a.norm AS before, b.norm AS after, b.place
FROM (FROM _figures WHERE place = 0) a
JOIN (FROM _figures WHERE is_compared) b USING (run, series, layer, tensor)
WHERE abs(b.norm - a.norm) > 1e-5 * a.norm
QUALIFY row_number() OVER (PARTITION BY run ORDER BY abs(b.norm - a.norm) DESC, tensor) = 1;

CREATE VIEW _broke AS
SELECT run, place, arg_min(layer, turn) AS layer, count(DISTINCT layer) AS layers
FROM _norms WHERE is_sick GROUP BY run, place
QUALIFY place = min(place) OVER (PARTITION BY run);

-- Where neighbours share a row, each cell is that of the one that changed most.
CREATE VIEW _bands AS
WITH _layers AS (
    SELECT run, layer, turn, ntile({rows}) OVER (PARTITION BY run ORDER BY turn, layer) AS band
    FROM (SELECT DISTINCT run, layer, turn FROM _norms)
),
_cells AS (
    SELECT run, band, place, arg_max(growth, abs(growth)) AS growth, bool_or(is_sick) AS is_sick,
        sqrt(sum(norm * norm)) AS norm
    FROM _norms JOIN _layers USING (run, layer) GROUP BY ALL
)
SELECT * FROM (
    SELECT run, band, arg_min(layer, turn) AS first, arg_max(layer, turn) AS last,
        count(*) AS layers, count(tensor) > 0 AS moved_most
    FROM _layers LEFT JOIN _moved USING (run, layer) GROUP BY ALL
) JOIN (
    SELECT run, band, list((place, growth, is_sick, norm) ORDER BY place) AS cells
    FROM _cells GROUP BY ALL
) USING (run, band)
ORDER BY run, band;
