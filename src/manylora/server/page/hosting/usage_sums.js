// The periods that usage is shown for, and sums of its rows. Times are seconds since 1970, in UTC.

export const HOUR = 3600;
export const DAY = 24 * HOUR;
export const COUNTS = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"];

/** A period runs from `start` up to but without `end`. Unless it `isOver`, it has the present. */
export function periodOf(name, now) {
  const endOfHour = (Math.floor(now / HOUR) + 1) * HOUR;
  const endOfDay = (Math.floor(now / DAY) + 1) * DAY;
  const today = new Date(1000 * now);
  const monthStart = (offset) => Date.UTC(today.getUTCFullYear(), today.getUTCMonth() + offset) / 1000;
  const periods = {
    "24 hours": { start: endOfHour - DAY, end: endOfHour },
    "7 days": { start: endOfDay - 7 * DAY, end: endOfDay },
    "30 days": { start: endOfDay - 30 * DAY, end: endOfDay },
    "this month": { start: monthStart(0), end: monthStart(1) },
    "last month": { start: monthStart(-1), end: monthStart(0), isOver: true },
  };
  return periods[name];
}

export function sumOf(rows) {
  const total = (count) => rows.reduce((sum, row) => sum + row[count], 0);
  return Object.fromEntries(COUNTS.map((count) => [count, total(count)]));
}

/** A Map with the sum of the rows for each key. */
export function sumBy(rows, keyOf) {
  return new Map([...Map.groupBy(rows, keyOf)].map(([key, group]) => [key, sumOf(group)]));
}
