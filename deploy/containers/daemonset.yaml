# A router on each host that is labelled net64=router. Name your own image and interface.
apiVersion: v1
kind: ConfigMap
metadata:
  name: net64
data:
  net64.toml: |
    iface = "eth0"
    # Apart from Agones's own 7000-8000, from NodePorts and from ephemeral ports.
    port = ["27000-27099"]
    max-nodes = 64
    # The user that game servers run as. They are isolated from the host's traffic and from other users' servers.
    allow-user = ["10064"]
    log-format = "json"
---
# The router outranks the game servers that depend on it. Some clusters keep the system's own classes for kube-system.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: net64
value: 1000000000
description: Net64's router, which carries the traffic of a host's game servers.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: net64
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: net64
  # Two routers cannot share a host, so the old pod goes first. The new one resumes its sessions.
  updateStrategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: net64
    spec:
      nodeSelector:
        net64: router
      hostNetwork: true
      priorityClassName: net64
      automountServiceAccountToken: false
      # A Service named net64 would otherwise set NET64_PORT, which the router takes for a setting.
      enableServiceLinks: false
      containers:
        - name: router
          image: registry.example/net64:0.1.0
          args: [router, --config, /etc/net64/net64.toml]
          env:
            - name: HOST_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            # The probes come to this address. If it is IPv6, put it in brackets.
            - name: NET64_METRICS
              value: $(HOST_IP):9464
          ports:
            - name: metrics
              containerPort: 9464
          livenessProbe:
            httpGet:
              path: /live
              port: metrics
            initialDelaySeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /ready
              port: metrics
            periodSeconds: 5
          # No CPU limit, since a throttled router holds up every player. The memory is enough for 64 isolated nodes
          # on one NIC with 64 queues. `net64 doctor` gives the figure for other settings.
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
            limits:
              memory: 2Gi
          securityContext:
            # Kubernetes gives added capabilities to no other user.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              add: [BPF, IPC_LOCK, NET_ADMIN, NET_RAW, PERFMON]
          volumeMounts:
            - name: control
              mountPath: /run/net64
            - name: state
              mountPath: /var/lib/net64
            - name: settings
              mountPath: /etc/net64
              readOnly: true
      volumes:
        - name: control
          hostPath:
            path: /run/net64
            type: DirectoryOrCreate
        # The deny and allow lists are saved here.
        - name: state
          hostPath:
            path: /var/lib/net64
            type: DirectoryOrCreate
        - name: settings
          configMap:
            name: net64
