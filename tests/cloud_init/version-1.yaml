version: 1
config:
  - type: physical
    name: eth0
    mac_address: "52:54:00:00:00:0A"
    mtu: 9000
    subnets:
      - type: static
        address: 192.0.2.5
        netmask: 255.255.255.0
        gateway: 192.0.2.1
        dns_nameservers: [192.0.2.53]
        dns_search: [one.example]
        routes:
          - { network: 198.51.100.0, netmask: 255.255.255.128, gateway: 192.0.2.2, metric: 7 }
      - { type: static6, address: "2001:db8::5/64", gateway: "2001:db8::1" }
  - { type: physical, name: eth1, subnets: [{ type: dhcp }, { type: dhcp6 }] }
  - { type: physical, name: eth2, mac_address: "52:54:00:00:00:0c" }
  - { type: physical, name: eth3, mac_address: "52:54:00:00:00:0d" }
  - type: bond
    name: bond0
    mtu: 1450
    bond_interfaces: [eth2, eth3]
    params: { bond-mode: 802.3ad, bond-miimon: 100, bond-lacp-rate: fast, bond-xmit-hash-policy: layer3+4 }
  - { type: vlan, name: bond0.20, vlan_link: bond0, vlan_id: 20 }
  - type: bridge
    name: br0
    bridge_interfaces: [bond0.20]
    params: { bridge_stp: "off", bridge_fd: 2 }
    subnets:
      - { type: static, address: 203.0.113.5/28, dns_nameservers: [203.0.113.1] }
