# Prometheus rules for daemons that are scraped under `job_name: scheduler`.
groups:
  - name: scheduler
    rules:
      - alert: SchedulerDown
        expr: up{job="scheduler"} == 0 or absent(up{job="scheduler"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The scheduler {{ $labels.instance }} does not answer"
          remedy: "Start the service, and read its log"

      - alert: SchedulerConnectionDown
        expr: scheduler_connection_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not connected to {{ $labels.server }}"
          remedy: "The daemon's log has the cause"

      - alert: SchedulerJobsOverdue
        expr: scheduler_jobs_overdue > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} jobs have been due for over a minute and have not started"
          remedy: "Run scheduler check"

      # Without these figures the alerts on jobs cannot fire.
      - alert: SchedulerJobMetricsMissing
        expr: scheduler_job_metrics_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets no figures on jobs from the database"
          remedy: "Run scheduler check"

      - alert: SchedulerJobsFailing
        expr: scheduler_jobs_failing > 0
        labels: {severity: warning}
        annotations:
          summary: "The latest firing of {{ $value }} jobs failed, was skipped or is unknown"
          remedy: "Run scheduler history --failed"

      - alert: SchedulerJobsWarned
        expr: scheduler_jobs_warned > 0
        labels: {severity: warning}
        annotations:
          summary: "The latest firing of {{ $value }} jobs succeeded with warnings"
          remedy: "Run scheduler check"

      - alert: SchedulerJobsInvalid
        expr: scheduler_jobs_invalid > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs have a schedule that cannot fire"
          remedy: "Run scheduler check"

      - alert: SchedulerOutcomeUnknown
        expr: increase(scheduler_firings_total{status="unknown"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A firing of {{ $labels.action }} may or may not have taken effect"
          remedy: "Find it with scheduler history --failed, and look for its effect"

      - alert: SchedulerFiringsLate
        expr: >
          histogram_quantile(0.99,
            sum by (instance, action, le) (rate(scheduler_firing_lateness_seconds_bucket[10m]))) > 15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Firings of {{ $labels.action }} start more than 15 s late"
          remedy: "Raise SCHEDULER_WORKERS, or spread the schedules"

      - alert: SchedulerDraining
        expr: scheduler_daemons_draining > 0 and scheduler_daemons_draining == scheduler_daemons_alive
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Every daemon is stopping, so jobs that are not known to be quick wait"
          remedy: "Start another daemon, or cancel the firings that it waits for"

      - alert: SchedulerFrozen
        expr: scheduler_frozen == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "The scheduler has been frozen for four hours"
          remedy: "If the maintenance is over, run scheduler thaw"
