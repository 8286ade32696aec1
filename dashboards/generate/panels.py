"""The kinds of panel that the dashboards use, and the frame around them."""

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

from meshtrace.diagnosis.causes import CAUSES

_SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
# Okabe and Ito's colours, which stay apart with colour blindness.
_PHASE_COLOURS = {
    "admission": "#D55E00",
    "engine_queue": "#E69F00",
    "model_load": "#CC79A7",
    "prefill": "#F0E442",
    "decode": "#0072B2",
    "tool": "#009E73",
    "prompt_prep": "#56B4E9",
    "assembly": "#8C6BB1",
    "transport": "#1B3A6B",
    "model_unsplit": "#666666",
    "other": "#AAAAAA",
}


def board(title, uid, rows, *, agents=True):
    built = (
        dashboard.Dashboard(f"meshtrace: {title}")
        .uid(uid)
        .tags(["meshtrace"])
        .time("now-1h", "now")
        .refresh("1m")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("meshtrace")
            .type(models.DashboardLinkType.DASHBOARDS)
            .tags(["meshtrace"])
            .include_vars(True)
            .keep_time(True)
        )
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_variable("service", "meshtrace_info, service_name"))
    )
    if agents:
        built.with_variable(
            _variable(
                "agent", '{__name__=~"meshtrace_requests_(total|in_flight)", service_name=~"$service"}, agent'
            )
        )
    number = 0
    for row in rows:
        for panel in row:
            built.with_panel(panel.id(number := number + 1).span(24 // len(row)))
    return built


def over_time(title, description, unit, queries, *, stacked=False, exemplars=False):
    panel = _panel(timeseries.Panel(), title, description, unit).height(9).min(0)
    for reference, (legend, query) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(_target(reference, legend, query).range().exemplar(exemplars))
    panel.legend(common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST))
    panel.tooltip(
        common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING)
    )
    if stacked:
        panel.fill_opacity(70).stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL))
    if "{{phase}}" in queries:
        for phase, colour in _PHASE_COLOURS.items():
            panel.override_by_name(phase, [_setting("color", {"mode": "fixed", "fixedColor": colour})])
    if "{{cause}}" in queries:
        for cause in CAUSES.values():
            panel.override_by_name(
                cause.name, [_setting("color", {"mode": "fixed", "fixedColor": cause.colour})]
            )
    return panel


def against_ceiling(title, description, unit, used, ceiling):
    """A measured figure is a solid line, a derived one is dashed, and a ceiling is dotted and red."""
    return (
        over_time(title, description, unit, used | ceiling)
        .override_by_regexp(
            "/.*derived.*/", [_setting("custom.lineStyle", {"fill": "dash", "dash": [10, 10]})]
        )
        .override_by_query(
            "B",
            [
                _setting("custom.lineStyle", {"fill": "dot", "dash": [0, 10]}),
                _setting("color", {"mode": "fixed", "fixedColor": "#D55E00"}),
            ],
        )
    )


def figure(title, description, unit, legend, query):
    panel = _panel(stat.Panel(), title, description, unit).height(5).no_value("no requests")
    panel.color_mode(styles.BigValueColorMode.NONE).graph_mode(styles.BigValueGraphMode.NONE)
    panel.text_mode(styles.BigValueTextMode.VALUE_AND_NAME).reduce_options(_latest())
    return panel.with_target(_target("A", legend, query).instant())


def bars(title, description, unit, legend, query):
    panel = _panel(bargauge.Panel(), title, description, unit).height(8).min(0).reduce_options(_latest())
    panel.orientation(styles.VizOrientation.HORIZONTAL).display_mode(styles.BarGaugeDisplayMode.BASIC)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("#0072B2"))
    # A lone bar would otherwise have no name.
    panel.display_name(legend.replace("{{", "${__field.labels.").replace("}}", "}"))
    return panel.with_target(_target("A", legend, query).instant())


def _panel(panel, title, description, unit):
    return panel.title(title).description(description).unit(unit).datasource(_SOURCE).interval("1m")


def _target(reference, legend, query):
    # OTLP exports once a minute by default. `$__rate_interval` heeds the target's interval, not the panel's.
    target = prometheus.Dataquery().ref_id(reference).datasource(_SOURCE).interval("1m")
    return target.expr(query).legend_format(legend)


def _variable(name, source):
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(_SOURCE)
        .query(f"label_values({source})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(models.VariableOption(selected=True, text="All", value="$__all"))
    )


def _latest():
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _setting(name, value):
    return models.DynamicConfigValue(id_val=name, value=value)
