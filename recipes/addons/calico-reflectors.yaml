# These are Calico's stored forms: projectcalico.org/v3 needs an API server that its manifest does not have.
apiVersion: crd.projectcalico.org/v1
kind: BGPPeer
metadata: { name: rr-mesh }
spec:
  nodeSelector: has(i-am-a-route-reflector)
  peerSelector: has(i-am-a-route-reflector)
---
apiVersion: crd.projectcalico.org/v1
kind: BGPPeer
metadata: { name: peer-to-rrs }
spec:
  nodeSelector: "!has(i-am-a-route-reflector) && !has(calico-group-id)"
  peerSelector: has(i-am-a-route-reflector)
---
apiVersion: crd.projectcalico.org/v1
kind: BGPPeer
metadata:
  name: "group-${kimg.item}"
  annotations: { kimg/for-each: "${kimg.groups}" }
spec:
  nodeSelector: "calico-group-id == '${kimg.item}'"
  peerSelector: "calico-rr-id == '${kimg.item}'"
---
apiVersion: crd.projectcalico.org/v1
kind: BGPConfiguration
metadata: { name: default }
spec:
  nodeToNodeMeshEnabled: false
  asNumber: "${kimg.as_number}"
