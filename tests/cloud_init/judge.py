"""Says what cloud-init makes of the file on standard input. It only parses and converts."""

import hashlib
import json
import sys
from types import SimpleNamespace

import yaml

PACKAGE, QUESTION = sys.argv[1:]
sys.path.insert(0, f"{PACKAGE}/usr/lib/python3/dist-packages")

from cloudinit import helpers, user_data, util
from cloudinit.config import cc_write_files
from cloudinit.distros import ug_util
from cloudinit.handlers.cloud_config import CloudConfigPartHandler
from cloudinit.net import netplan, network_state, networkd
from cloudinit.sources.helpers import openstack

with open(f"{PACKAGE}/etc/cloud/cloud.cfg") as file:
    DEBIAN = yaml.safe_load(file)


def digest(content):
    return "sha256:" + hashlib.sha256(util.encode_text(content)).hexdigest()


def meaning(blob):
    """What `kimg check --json` should print, and the keys that this has no result for."""
    paths = helpers.Paths({})
    handler = CloudConfigPartHandler(paths)
    handler.cloud_buf, scripts, other_parts = {}, [], 0
    for part in user_data.UserDataProcessor(paths).process(blob).walk():
        if user_data.is_skippable(part):
            continue
        kind, body = part.get_content_type(), util.fully_decoded_payload(part)
        if kind == "text/cloud-config" and util.load_yaml(body):
            handler._merge_part(body, dict(part))
        elif kind == "text/x-shellscript":
            scripts.append(digest(body))
        elif kind != "text/cloud-config" or yaml.safe_load(body):
            other_parts += 1

    config, left = handler.cloud_buf, []
    ntp, ca_certs = config.pop("ntp", {}), config.pop("ca_certs", {})
    commands = lambda key: [digest(util.shellify(config.pop(key)))] if key in config else []
    expected = {
        "boot_scripts": commands("bootcmd"),
        "scripts": scripts + commands("runcmd"),
        "time_servers": ntp.get("servers", []) + ntp.get("pools", []),
        "ca_certs": {
            "remove_defaults": ca_certs.get("remove_defaults", False),
            "trusted": [pem.strip() for pem in ca_certs.get("trusted", [])],
        },
        "files": list(files(config.pop("write_files", []), left)),
        "mounts": list(mounts(config, left)),
        "accounts": accounts(config, left),
    }
    return {"expected": expected, "left": left + list(config), "other_parts": other_parts}


def files(entries, left):
    for index, entry in enumerate(entries):
        if entry["path"].startswith(("/bin/", "/usr/bin/")):
            left.append(f"write_files.{index}")
            continue
        layers = cc_write_files.canonicalize_extraction(entry.get("encoding"))
        yield {
            "path": entry["path"],
            "content": digest(cc_write_files.extract_contents(entry.get("content", ""), layers)),
            "mode": cc_write_files.decode_perms(entry.get("permissions"), None),
            "owner": entry.get("owner"),
        }


def mounts(config, left):
    """cloud-init's own code for these edits the machine's fstab, so they are compared as written."""
    defaults = config.pop("mount_default_fields", [])
    for index, entry in enumerate(config.pop("mounts", [])):
        if entry[0].startswith("ephemeral"):
            left.append(f"mounts.{index}")
        else:
            yield dict(zip(["target", "kind", "options"], (entry + defaults[len(entry):])[1:]))


def accounts(config, left):
    given = {key: config.pop(key) for key in ["users", "groups", "user"] if key in config}
    distro = SimpleNamespace(get_default_user=lambda: DEBIAN["system_info"]["default_user"])
    users, groups = ug_util.normalize_users_groups({"users": DEBIAN["users"], **given}, distro)
    if config.pop("disable_root", True) is False:
        users["root"] = {"default": True, "lock_passwd": False}
    if config.pop("ssh_pwauth", False):
        left.append("ssh_pwauth")
    host_keys = {}
    for name, key in config.pop("ssh_keys", {}).items():
        kind, half = name.split("_")
        if kind == "dsa":
            left.append(f"ssh_keys.{name}")
        else:
            suffix = ".pub" if half == "public" else ""
            host_keys[f"ssh_host_{kind}_key{suffix}"] = digest(key.strip() + "\n")
    users = sorted(users.items(), key=lambda pair: pair[1].pop("default"))
    return {
        "groups": groups,
        "users": [user(name, settings, left) for name, settings in users],
        "keys": config.pop("ssh_authorized_keys", []),
        "host_keys": host_keys,
    }


def user(name, settings, left):
    sudo, password = settings.pop("sudo", None) or [], settings.pop("passwd", None)
    groups = util.uniq_merge(settings.pop("groups", []))
    result = {
        "name": name,
        "groups": sorted(group.strip() for group in groups),
        "sudo": [sudo] if isinstance(sudo, str) else sudo,
        "password": password and {"is_hashed": True},
        "lock_passwd": settings.pop("lock_passwd", True),
        "system": settings.pop("system", False),
        "ssh_authorized_keys": settings.pop("ssh_authorized_keys", []),
    }
    for key in ["gecos", "shell", "primary_group", "expiredate", "inactive"]:
        result[key] = settings.pop(key, None)
    left.extend(settings)
    return result


def state(blob):
    config = yaml.safe_load(blob)
    if "links" in config:
        names = {link.get("ethernet_mac_address"): link["id"] for link in reversed(config["links"])}
        config = openstack.convert_net_json(config, names)
    return network_state.parse_net_config_data(config)


answer = {
    "meaning": meaning,
    "netplan": lambda blob: netplan.Renderer({"features": []})._render_content(state(blob)),
    "networkd": lambda blob: networkd.network_state_to_networkd(state(blob)),
}[QUESTION](sys.stdin.buffer.read())
print(json.dumps(answer))
