# A Prometheus rule file. For the Prometheus Operator, put `groups` under the `spec` of a PrometheusRule, or set the
# chart's prometheusRule.enabled. The label `node` comes from the ServiceMonitor; without it the texts give the address.
groups:
- name: ascend-device-plugin
  rules:
  - alert: AscendChipFenced
    expr: ascend_device_plugin_chip_healthy == 0
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: >-
        Chip {{ $labels.id }} on {{ or $labels.node $labels.instance }} is unhealthy and takes no pods.
        The node's events name the fault codes.
  - alert: AscendChipKeepsFailing
    # Not increase(), which extrapolates, and can make two faults of one.
    expr: ascend_device_plugin_chip_faults_total - min_over_time(ascend_device_plugin_chip_faults_total[1d]) >= 2
    labels: {severity: warning}
    annotations:
      summary: >-
        Chip {{ $labels.id }} on {{ or $labels.node $labels.instance }} has failed {{ $value }} times within a day.
        Cordon it, and have it repaired. The node's event ChipIsolated says until when it takes no pods.
  - alert: AscendChipWithheld
    expr: ascend_device_plugin_chip_withheld{reason=~"has_vnpu|not_shared"} == 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: >-
        Chip {{ $labels.id }} on {{ or $labels.node $labels.instance }} takes no new pods ({{ $labels.reason }}).
        Run ascend-device-plugin --check there.
  - alert: AscendChipsMissing
    expr: ascend_device_plugin_chips_missing > 0
    for: 5m  # a card may come up late after a boot
    labels: {severity: warning}
    annotations:
      summary: >-
        The driver on {{ or $labels.node $labels.instance }} does not list {{ $value }} of its chips.
        Run npu-smi info there.
  - alert: AscendNodeLostAllChips
    # The label `node` outlasts the plugin's pod, which `instance` does not. The second half is for scrapes without it.
    # For a node that has given up its chips for good, the alert ends after a week.
    expr: >-
      (ascend_device_plugin_chips{node!=""} == 0 and on (node) max_over_time(ascend_device_plugin_chips[7d]) > 0)
      or (ascend_device_plugin_chips == 0 and max_over_time(ascend_device_plugin_chips[7d]) > 0)
    for: 5m  # the driver may come up late after a boot
    labels: {severity: critical}
    annotations:
      summary: >-
        The node {{ or $labels.node $labels.instance }} had NPUs, and now has none.
        Run npu-smi info there: after a kernel update the driver may have to be installed again.
  - alert: AscendConfigInvalid
    expr: ascend_device_plugin_config_valid == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: >-
        The config on {{ or $labels.node $labels.instance }} is missing or has a mistake, which the plugin's log names.
        Fix it now: a plugin cannot restart with a config that it has rejected.
  - alert: AscendNodeNotReporting
    # The second half catches a plugin that has never reported, as when the driver lists no chip.
    # In standalone mode there is no scheduler to report to.
    expr: >-
      ascend_device_plugin_last_report_age_seconds > 90
      or (ascend_device_plugin_build_info{mode!="standalone"}
      unless on (instance) ascend_device_plugin_last_report_age_seconds)
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: >-
        The scheduler hears nothing from {{ or $labels.node $labels.instance }}.
        Run ascend-device-plugin --check there.
  - alert: AscendPodsRefused
    expr: increase(ascend_device_plugin_allocations_total{outcome!="granted"}[10m]) > 0
    labels: {severity: warning}
    annotations:
      summary: >-
        Pods on {{ or $labels.node $labels.instance }} are refused ({{ $labels.outcome }}).
        kubectl describe pod says why.
  - alert: AscendStartsBlocked
    expr: increase(ascend_device_plugin_starts_blocked_total[10m]) > 0
    labels: {severity: warning}
    annotations:
      summary: >-
        The plugin on {{ or $labels.node $labels.instance }} kept a container from starting with another one's NPUs.
        Find its pod with kubectl get events -A --field-selector reason=StartBlocked.
        Create that pod again if it has no controller.
  - alert: AscendPluginDown
    expr: up{job="hami-ascend-device-plugin-metrics"} == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: The device plugin on {{ or $labels.node $labels.instance }} does not answer, so new NPU pods fail there.
