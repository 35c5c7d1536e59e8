# A Python service under `harness monitor`. Its image has the wheel installed. See docs/production.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: search
spec:
  replicas: 2
  selector:
    matchLabels: {app: search}
  template:
    metadata:
      labels: {app: search}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
        # For Pyroscope's collector.
        profiles.grafana.com/memory.scrape: "true"
        profiles.grafana.com/memory.port: "9464"
    spec:
      containers:
        - name: search
          image: search
          # As the service's ancestor, the monitor needs no capability to attach.
          command: [harness, monitor, --dir, /reports, --listen, "0.0.0.0:9464", --]
          args: [uvicorn, "service:app", --host, 0.0.0.0, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
            - {name: memory, containerPort: 9464}
          # Leave 512 MiB over what the service needs, for the monitor's closer looks.
          resources:
            requests: {memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: reports, mountPath: /reports}
      volumes:
        # It outlasts the container, so the report of a run that was killed is in /reports/previous-1.
        - {name: reports, emptyDir: {sizeLimit: 64Mi}}
