# Three control planes and an autoscaled group of workers, in one subnet. See docs/clouds.md.
terraform {
  required_providers {
    aws = { source = "hashicorp/aws", version = "~> 6.0" }
  }
}

variable "name" { default = "prod" }
variable "image" { description = "What `kimg publish aws` printed" }
variable "secret" { description = "`secrets_in` of cluster.toml" }
variable "subnet" { description = "A subnet's id. It needs a route to AWS's APIs" }
variable "operators" { description = "The range from which kubectl and kimg may connect" }
variable "control_plane" { type = set(string) }

data "aws_subnet" "nodes" { id = var.subnet }

resource "aws_security_group" "nodes" {
  name   = var.name
  vpc_id = data.aws_subnet.nodes.vpc_id
  ingress {
    protocol  = "-1"
    from_port = 0
    to_port   = 0
    self      = true
  }
  dynamic "ingress" {
    for_each = [811, 6443]
    content {
      protocol    = "tcp"
      from_port   = ingress.value
      to_port     = ingress.value
      cidr_blocks = [var.operators]
    }
  }
  egress {
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    cidr_blocks = ["0.0.0.0/0"]
  }
}

resource "aws_iam_role" "control_plane" {
  name = "${var.name}-control-plane"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "control_plane" {
  role = aws_iam_role.control_plane.id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Effect = "Allow", Action = "secretsmanager:GetSecretValue", Resource = var.secret },
      { Effect = "Allow", Action = "ec2:DescribeInstances", Resource = "*" },
    ]
  })
}

resource "aws_iam_instance_profile" "control_plane" {
  name = aws_iam_role.control_plane.name
  role = aws_iam_role.control_plane.name
}

resource "aws_instance" "control_plane" {
  for_each               = var.control_plane
  ami                    = var.image
  instance_type          = "m7a.large"
  subnet_id              = var.subnet
  private_ip             = each.key
  vpc_security_group_ids = [aws_security_group.nodes.id]
  iam_instance_profile   = aws_iam_instance_profile.control_plane.name
  user_data              = file("control-plane.user-data")
  tags                   = { Name = "${var.name}-control-plane" }

  # Replacing them together would lose the cluster. `kimg cluster upgrade` changes their image.
  lifecycle {
    prevent_destroy = true
    ignore_changes  = [ami, user_data, instance_type]
  }
}

resource "aws_launch_template" "worker" {
  name                   = "${var.name}-worker"
  image_id               = var.image
  instance_type          = "m7a.large"
  vpc_security_group_ids = [aws_security_group.nodes.id]
  user_data              = filebase64("worker.user-data")
}

resource "aws_autoscaling_group" "workers" {
  name                = "${var.name}-workers"
  min_size            = 2
  max_size            = 10
  vpc_zone_identifier = [var.subnet]
  launch_template {
    id      = aws_launch_template.worker.id
    version = aws_launch_template.worker.latest_version
  }
}
