apiVersion: v1
kind: ServiceAccount
metadata: { name: kube-router, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: kube-router }
rules:
  - apiGroups: [""]
    resources: [endpoints, namespaces, nodes, pods, services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch]
  # For `run-loadbalancer`, with the Role below.
  - apiGroups: [""]
    resources: [services/status]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: kube-router }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kube-router }
subjects:
  - { kind: ServiceAccount, name: kube-router, namespace: kube-system }
---
# Every worker has this account's token, so it may touch no Lease of the control plane's.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: kube-router, namespace: kube-system }
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kube-router-lballoc]
    verbs: [get, update]
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: { name: kube-router-lballoc, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: kube-router, namespace: kube-system }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: kube-router }
subjects:
  - { kind: ServiceAccount, name: kube-router, namespace: kube-system }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-router
  namespace: kube-system
  labels: { k8s-app: kube-router }
spec:
  selector:
    matchLabels: { k8s-app: kube-router }
  template:
    metadata:
      labels: { k8s-app: kube-router }
    spec:
      serviceAccountName: kube-router
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      nodeSelector: { kubernetes.io/os: linux }
      tolerations:
        - operator: Exists
      containers:
        - name: kube-router
          image: "${kimg.image.kube-router}"
          imagePullPolicy: IfNotPresent
          args: ["${kimg.kube_router_flags}"]
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - { name: KUBE_ROUTER_CNI_CONF_FILE, value: /etc/cni/net.d/10-kuberouter.conflist }
          resources:
            requests: { cpu: 100m, memory: 100Mi }
          securityContext: { privileged: true }
          readinessProbe:
            httpGet: { path: /healthz, port: 20244 }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: 20244 }
            initialDelaySeconds: 60
            timeoutSeconds: 5
          volumeMounts:
            - { name: cni, mountPath: /etc/cni/net.d }
            - { name: kubeconfig, mountPath: /var/lib/kube-router/kubeconfig, readOnly: true }
            - { name: modules, mountPath: /lib/modules, readOnly: true }
            - { name: xtables-lock, mountPath: /run/xtables.lock }
      volumes:
        - name: cni
          hostPath: { path: /etc/cni/net.d, type: Directory }
        - name: kubeconfig
          hostPath: { path: /run/kimg/kube-router.conf, type: File }
        - name: modules
          hostPath: { path: /usr/lib/modules, type: Directory }
        - name: xtables-lock
          hostPath: { path: /run/xtables.lock, type: FileOrCreate }
