# Three control planes and a managed group of workers, in one zone. See docs/clouds.md.
terraform {
  required_providers {
    google = { source = "hashicorp/google", version = "~> 7.0" }
  }
}

variable "name" { default = "prod" }
variable "image" { description = "What `kimg publish gce` printed" }
variable "secret" { description = "`secrets_in` of cluster.toml" }
variable "subnet" { description = "A subnet's name. It needs Private Google Access, or a NAT" }
variable "operators" { description = "The range from which kubectl and kimg may connect" }
variable "control_plane" { type = set(string) }

data "google_compute_subnetwork" "nodes" { name = var.subnet }

resource "google_compute_firewall" "nodes" {
  name        = "${var.name}-nodes"
  network     = data.google_compute_subnetwork.nodes.network
  source_tags = [var.name]
  target_tags = [var.name]
  allow { protocol = "all" }
}

resource "google_compute_firewall" "operators" {
  name          = "${var.name}-operators"
  network       = data.google_compute_subnetwork.nodes.network
  source_ranges = [var.operators]
  target_tags   = [var.name]
  allow {
    protocol = "tcp"
    ports    = [811, 6443]
  }
}

resource "google_service_account" "control_plane" { account_id = "${var.name}-control-plane" }

resource "google_secret_manager_secret_iam_member" "keys" {
  secret_id = var.secret
  role      = "roles/secretmanager.secretAccessor"
  member    = google_service_account.control_plane.member
}

resource "google_project_iam_member" "machines" {
  project = data.google_compute_subnetwork.nodes.project
  role    = "roles/compute.viewer"
  member  = google_service_account.control_plane.member
}

resource "google_compute_instance" "control_plane" {
  for_each     = var.control_plane
  name         = "${var.name}-${replace(each.key, ".", "-")}"
  machine_type = "n2-standard-2"
  tags         = [var.name]
  metadata     = { user-data = file("control-plane.user-data") }
  boot_disk {
    initialize_params {
      image = var.image
      size  = 50
      type  = "pd-ssd"
    }
  }
  network_interface {
    subnetwork = var.subnet
    network_ip = each.key
  }
  service_account {
    email  = google_service_account.control_plane.email
    scopes = ["cloud-platform"]
  }

  # Replacing them together would lose the cluster. `kimg cluster upgrade` changes their image.
  lifecycle {
    prevent_destroy = true
    ignore_changes  = [boot_disk, metadata, machine_type]
  }
}

resource "google_compute_instance_template" "worker" {
  name_prefix  = "${var.name}-worker-"
  machine_type = "n2-standard-2"
  tags         = [var.name]
  metadata     = { user-data = file("worker.user-data") }
  disk {
    source_image = var.image
    disk_size_gb = 50
  }
  network_interface { subnetwork = var.subnet }
  lifecycle { create_before_destroy = true }
}

resource "google_compute_instance_group_manager" "workers" {
  name               = "${var.name}-workers"
  base_instance_name = "${var.name}-worker"
  target_size        = 2
  version { instance_template = google_compute_instance_template.worker.id }
}
