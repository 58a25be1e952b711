"""The page's style sheet, and the policy that lets a browser use that and nothing else."""

from base64 import b64encode
from hashlib import sha256

STYLE = """
:root { color-scheme: light dark; --paper: #fff; --ink: #1b1f24; --faint: #5d6672; --rule: #e2e5e9;
  --wash: #f3f5f7; --succeeded: #3f9d6b; --warned: #a87900; --failed: #cf222e; --unknown: #8a46d6;
  --skipped: #8a6a00; --running: #1f78d1; --expected: #75849a; --slow: #c25400;
  --names: 17rem; --figures: 8.5rem; --track: calc(var(--names) + var(--figures)) }
@media (prefers-color-scheme: dark) { :root { --paper: #12161c; --ink: #e4e8ee; --faint: #98a2b0;
  --rule: #2a313b; --wash: #1a2028; --succeeded: #3d9c6a; --warned: #dcb13c; --failed: #ff6b6b;
  --unknown: #b98cf5; --skipped: #dcb13c; --running: #58a9f7; --expected: #8494ab;
  --slow: #ffa14d } }
body { margin: 0; padding: 1rem 1.5rem 2rem; background: var(--paper); color: var(--ink);
  font: 13px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums }
h1 { margin: 0; font-size: 1.15rem }
p { margin: .15rem 0; color: var(--faint) }
nav { float: right } nav > * { margin-left: .8em } a { color: var(--running) }
ul { margin: .7rem 0; padding: 0; list-style: none }
li { overflow-wrap: anywhere; padding: .1rem 0 .1rem 5.6rem }
li i { float: left; margin-left: -5.6rem; width: 5rem; border: 1px solid; border-radius: 3px;
  color: var(--c); font: 600 10px/17px system-ui, sans-serif; text-align: center;
  text-transform: uppercase }
.succeeded { --c: var(--succeeded) } .warned { --c: var(--warned) } .failed { --c: var(--failed) }
.unknown { --c: var(--unknown) } .skipped { --c: var(--skipped) } .running { --c: var(--running) }
.expected { --c: var(--expected) } .slow { --c: var(--slow) }
.alarm { color: var(--failed); font-weight: 600 }
.legend { display: flex; flex-wrap: wrap; gap: 0 1.1rem; margin: .5rem 0; font-size: 11px }
.legend svg { display: inline; width: 24px; margin-right: .45em; vertical-align: middle }
main { position: relative }
svg { display: block; width: 100%; height: 22px; overflow: visible }
.defs { position: absolute; width: 0; height: 0 }
.behind { position: absolute; left: var(--track); width: calc(100% - var(--track)); height: 100% }
.behind line { stroke: var(--rule) } .behind .now { stroke: var(--ink) }
.behind .ahead { fill: var(--wash) } .behind .slow { fill: var(--c); opacity: .13 }
.frozen { fill: var(--running); opacity: .15 }
.row { position: relative; display: grid; align-items: center;
  grid-template-columns: var(--names) var(--figures) 1fr }
main > .row:hover { background: #8882 }
.name { display: flex; gap: .5em; min-width: 0; padding-right: .7rem; white-space: nowrap }
.name bdi { overflow: hidden; text-overflow: ellipsis; color: var(--c) }
small, .figures span + span, header .row { color: var(--faint) } small { font-size: 11px }
.name small { align-self: center; flex: none; max-width: 45%; overflow: hidden }
.figures { display: flex; padding-right: .8rem } .figures span { flex: 1; text-align: right }
.figures b { color: var(--slow) }
header { position: sticky; top: 0; z-index: 1; background: var(--paper);
  border-bottom: 1px solid var(--rule) }
header .load { height: 46px } .load rect { fill: var(--ink); shape-rendering: crispEdges }
.load .peak { opacity: .2 } .load .lasting { opacity: .7 } .load .lasting.expected { opacity: .35 }
.load .peak.expected { opacity: .12 }
text { fill: var(--c, var(--faint)); font-size: 11px; text-anchor: middle }
.row g text, .legend text, text.now, .load text { font-weight: 700; font-size: 12px;
  paint-order: stroke; stroke: var(--paper); stroke-width: 3px }
text.now, .load text { fill: var(--ink) } text.after { text-anchor: start }
g rect { fill: var(--c); stroke: var(--c) }
g.expected rect, g.skipped rect { fill-opacity: .15 }
g rect.over { fill: url(#over); stroke: var(--slow) } #over rect { fill: var(--slow) }
#over path { stroke: var(--paper); stroke-width: 1.5 }
g line { stroke: var(--faint) }
g line.many { stroke: var(--c); stroke-width: 6; stroke-dasharray: 1 2 }
@media (max-width: 1200px) { text.minor { display: none } :root { --names: 14rem } }
@media (max-width: 760px) { body { padding: .8rem } :root { --track: 0px }
  .row { grid-template-columns: 1fr var(--figures) } .row svg { grid-column: 1 / -1 }
  main > .row { border-bottom: 1px solid var(--rule); padding-top: 2px }
  .figures { padding: 0 } }
"""
_DIGEST = b64encode(sha256(STYLE.encode()).digest()).decode()
POLICY = f"default-src 'none'; style-src 'sha256-{_DIGEST}'; base-uri 'none'; form-action 'none'"
