{{- $devices := dict "root" . "name" .Values.config.deviceConfigMapName "key" "device-config.yaml" }}
{{- $_ := set $devices "create" .Values.config.create }}
{{- with .Values.deviceConfig }}
{{- $_ = set $devices "content" (tpl . $) }}
{{- end }}
{{- $_ = set $devices "fallback" (.Files.Get "files/config.yaml") }}
{{- if not (or .Values.standalone .Values.config.existingDeviceConfigMapName) }}
{{- $_ = set $devices "settings" (include "plugin.sliceSettings" . | fromYaml) }}
{{- end }}
{{- include "plugin.configMap" $devices }}

{{- with (.Values.nodeConfig | default "" | fromYaml).Error }}
{{- fail (printf "nodeConfig does not parse (%s). It must be YAML of the form `nodes: [{name: my-node}]`." .) }}
{{- end }}
{{- $nodes := dict "root" . "name" (include "plugin.nodeConfigMapName" .) "key" "node-config.yaml" }}
{{- $_ = set $nodes "create" .Values.nodeConfigMap.create }}
{{- $_ = set $nodes "content" .Values.nodeConfig }}
{{- $_ = set $nodes "fallback" "nodes: []" }}
{{- include "plugin.configMap" $nodes }}
