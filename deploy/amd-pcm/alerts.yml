groups:
  - name: amduprof
    rules:
      - alert: AmdUprofExporterDown
        expr: up{job="amduprof"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"

      - alert: AmdUprofNoSamples
        expr: amd_uprof_up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has no fresh sample; see the exporter's log"

      - alert: AmdUprofRestarting
        expr: increase(amd_uprof_process_restarts_total[15m]) > 3
        labels:
          severity: warning
        annotations:
          summary: "AMDuProfPcm keeps dying or hanging on {{ $labels.instance }}"

      - alert: AmdUprofParseErrors
        expr: increase(amd_uprof_parse_errors_total[5m]) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} keeps skipping lines; --dump-raw shows them"

      # Half of the reads cross sockets, at a rate that matters: memory is badly placed.
      - alert: AmdUprofRemoteReadsHigh
        expr: |
          amd_uprof_remote_dram_read_data_bytes_gbps > 20
            and amd_uprof_remote_dram_read_data_bytes_gbps > amd_uprof_local_dram_read_data_bytes_gbps
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Most DRAM reads of {{ $labels.scope }} on {{ $labels.instance }} are remote"
