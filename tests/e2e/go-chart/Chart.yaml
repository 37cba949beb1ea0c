# A chart of the form that HAMi's Go plugin 1.4 has: its values, object names, selector and ConfigMaps.
apiVersion: v2
name: ascend-device-plugin
version: 0.1.0
