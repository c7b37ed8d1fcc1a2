# For `promtool test rules`. Each alert has a time at which it fires, and one at which it must not.
rule_files: [../../daemonset/chart/files/controller-alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a fault that is over in minutes alerts nobody, and one that lasts does
    interval: 1m
    input_series:
      - { series: 'unmoor_controller_leader{pod="a"}', values: 1x9 0x2 1x18 0x70 }
      - { series: 'unmoor_controller_leader{pod="b"}', values: 0x100 }
      - { series: 'unmoor_controller_nodes{state="covered"}', values: 5x100 }
      - { series: 'unmoor_controller_nodes{state="unmapped"}', values: 3x100 }
      - { series: 'unmoor_controller_nodes{state="uncovered"}', values: 1x100 }
      - { series: 'unmoor_controller_nodes{state="held"}', values: 0x9 1x2 0x18 1x70 }
      - { series: 'unmoor_controller_nodes{state="switched-off"}', values: 1x12 0x18 1x70 }
      - { series: 'unmoor_controller_machines{state="hooked"}', values: 4x100 }
      - { series: 'unmoor_controller_machines{state="waiting"}', values: 1x12 0x18 1x70 }
      - { series: 'unmoor_controller_releases_total{outcome="released"}', values: 0x5 1x95 }
      - { series: 'unmoor_controller_releases_total{outcome="incomplete"}', values: 0x70 1x30 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 12m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="UnmoorControllerDown"}', value: 1 }
          - { labels: '{alertname="UnmoorNodesNotCovered"}', value: 1 }
          - { labels: '{alertname="UnmoorSilentNodeHeld"}', value: 1 }
          - { labels: '{alertname="UnmoorMachineStillOff"}', value: 1 }
          - { labels: '{alertname="UnmoorControllerFellShort"}', value: 1 }
          - { labels: '{alertname="UnmoorMachineWaits"}', value: 1 }
