rule_files:
  - alerts.yml

scrape_configs:
  - job_name: amduprof
    scrape_interval: 5s
    static_configs:
      - targets:
          - epyc-01.example.com:9836
          - epyc-02.example.com:9836
