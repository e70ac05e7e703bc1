"""The report's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #fff; --card: #f5f6f8; --ink: #1c2128; --soft: #59636e;
  --rule: #dde1e6; --before: #b45309; --after: #0b63ce; }
@media (prefers-color-scheme: dark) {
  :root { --page: #111418; --card: #1b2027; --ink: #e6eaef; --soft: #9aa5b1; --rule: #2e353e;
    --before: #f0a652; --after: #62adff; }
}
body { max-width: 960px; margin: 0 auto; padding: 28px 20px 48px; background: var(--page); color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; }
h1 { margin: 0; font-size: 24px; overflow-wrap: anywhere; }
h2 { margin: 32px 0 4px; font-size: 17px; }
p { margin: 4px 0 8px; overflow-wrap: anywhere; }
code { font: 12px ui-monospace, monospace; overflow-wrap: anywhere; }
small, .note, summary, th, dt { color: var(--soft); }
small { display: block; font-size: 12px; }
summary { padding: 6px 0; cursor: pointer; }
dl { display: flex; flex-wrap: wrap; gap: 10px; margin: 18px 0 0; }
dl div { flex: 1 1 120px; padding: 10px; border-radius: 8px; background: var(--card); }
dd { margin: 0; font-size: 21px; font-weight: 600; }
dd small { font-weight: 400; }
.scroll { overflow-x: auto; }
table { width: 100%; min-width: 640px; border-collapse: collapse; }
th, td { padding: 5px 14px 5px 0; border-bottom: 1px solid var(--rule);
  text-align: left; vertical-align: top; }
th { font-size: 12px; font-weight: 500; }
th:last-child, td:last-child { padding-right: 0; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.flag { white-space: nowrap; }
.part { padding-left: 14px; }
.before { color: var(--before); }
.after { color: var(--after); }
.share { display: block; height: 3px; margin: 2px 0 0 auto; border-radius: 2px; background: currentColor; }
svg { display: block; width: 100%; min-width: 640px; }
svg text { fill: var(--soft); font-size: 12px; }
svg .label { fill: currentColor; font-size: 13px; font-weight: 600; paint-order: stroke; stroke: var(--page);
  stroke-width: 4px; stroke-linejoin: round; }
.grid { stroke: var(--rule); }
.area { fill: currentColor; fill-opacity: .2; stroke: currentColor; stroke-linejoin: round; }
.area.after { fill-opacity: .4; }
.level { stroke: currentColor; stroke-dasharray: 3 4; }
.trace { fill: none; stroke: currentColor; stroke-width: 1.5; }
.box { fill: var(--card); stroke: var(--rule); }
.box.focus { stroke: var(--after); stroke-width: 2; }
.edge { fill: none; stroke: var(--soft); stroke-dasharray: 3 4; }
.edge.chosen { stroke: var(--after); stroke-dasharray: none; stroke-width: 1.5; }
svg .heading { fill: var(--ink); font-weight: 600; }
svg text.chosen { fill: var(--after); font-weight: 600; }
circle { fill: currentColor; stroke: var(--page); stroke-width: 1.5; }
"""
