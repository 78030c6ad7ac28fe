"""`mcpsh check`: finds the faults of a loaded script."""

from mcpsh.authoring.check import declarations, flow, needs, pitfalls, replay, statuses
from mcpsh.authoring.check.code import Finding, ScriptCode, silenced_rules
from mcpsh.loading.script import LoadedScript


def check_script(loaded: LoadedScript, server_name: str | None = None) -> list[Finding]:
    """Run every rule, and return the findings that no comment silences, in order of location."""
    spec, code = loaded.spec, ScriptCode(loaded)
    of_load = [
        *(Finding("load", *diagnostic) for diagnostic in (*spec.errors, *spec.left_out)),
        *(Finding("load-warning", *diagnostic) for diagnostic in spec.warnings),
    ]
    findings = [
        *declarations.check_declarations(loaded, code),
        *needs.check_requirements(loaded, code),
        *flow.check_flow(loaded, code),
        *pitfalls.check_pitfalls(spec, code),
        *statuses.check_statuses(code),
        *replay.check_replay(spec, code),
        *declarations.check_jobs(spec),
        *pitfalls.check_failure_messages(spec, code),
        *declarations.check_client_limits(spec, server_name or spec.header.name),
        *needs.check_shellcheck(loaded, code),
    ]
    silenced = silenced_rules(loaded, code)
    findings = [each._replace(where=spec.locate(each.where)) for each in findings if each[:2] not in silenced]
    kept = {*findings, *(each for each in of_load if each.rule == "load" or each[:2] not in silenced)}
    return sorted(kept, key=lambda finding: (finding.where, finding.rule, finding.cause))
