-- A write that a former holder cannot make once its successor has written:
--   psql -v token="$DLOCK_FENCING_TOKEN" -v body='...' -f fenced_write.sql
CREATE TABLE IF NOT EXISTS reports (
  name text PRIMARY KEY,
  body text NOT NULL,
  fencing_token bigint NOT NULL
);

-- If this changes no row, the lock has moved on: stop.
INSERT INTO reports VALUES ('nightly', :'body', :token)
ON CONFLICT (name) DO UPDATE SET body = excluded.body, fencing_token = excluded.fencing_token
WHERE reports.fencing_token <= excluded.fencing_token;
