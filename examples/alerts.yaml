# A Prometheus rule file. For the Prometheus Operator, put `groups` under the `spec` of a PrometheusRule.
groups:
- name: ascend-device-plugin
  rules:
  - alert: AscendChipFenced
    expr: ascend_device_plugin_chip_healthy == 0
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: Chip {{ $labels.id }} on {{ $labels.node }} takes no pods. The node's events name the fault codes.
  - alert: AscendNodeNotReporting
    # The second half catches a plugin that has never reported, as when the driver lists no chip.
    expr: >-
      ascend_device_plugin_last_report_age_seconds > 90
      or (ascend_device_plugin_build_info unless on (instance) ascend_device_plugin_last_report_age_seconds)
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: The scheduler hears nothing from {{ $labels.node }}. Run ascend-device-plugin --check there.
  - alert: AscendPodsRefused
    expr: increase(ascend_device_plugin_allocations_total{outcome!="granted"}[10m]) > 0
    labels: {severity: warning}
    annotations:
      summary: Pods on {{ $labels.node }} are refused ({{ $labels.outcome }}). kubectl describe pod says why.
  - alert: AscendPluginDown
    expr: up{job="hami-ascend-device-plugin-metrics"} == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: The device plugin on {{ $labels.node }} does not answer, so new NPU pods fail there.
