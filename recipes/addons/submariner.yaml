# An administrator adds brokerK8sApiServerToken, brokerK8sCA and ceIPSecPSK. kimg leaves fields that it did not set.
apiVersion: submariner.io/v1alpha1
kind: Submariner
metadata:
  name: submariner
  annotations: { kimg/if: "${kimg.broker}" }
spec:
  namespace: submariner-operator
  clusterID: "${kimg.cluster}"
  clusterCIDR: "${kimg.pod_range}"
  serviceCIDR: "${kimg.service_range}"
  broker: k8s
  brokerK8sApiServer: "${kimg.broker}"
  brokerK8sRemoteNamespace: submariner-k8s-broker
  cableDriver: libreswan
  ceIPSecNATTPort: 4500
  natEnabled: "${kimg.nat}"
  connectionHealthCheck: { enabled: true, intervalSeconds: 1, maxPacketLossCount: 5 }
  serviceDiscoveryEnabled: true
  # Otherwise the operator edits the Corefile, which kimg puts back.
  coreDNSCustomConfig: { configMapName: coredns-custom, namespace: kube-system }
