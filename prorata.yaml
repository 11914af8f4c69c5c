# prorata's settings. `prorata up` reads the file of this name in the current directory.
# Every key is optional, and docs/settings.md lists them all.
# Run `prorata up` again to apply any change. Tasks run on.

fairness: hdrf       # what a role leaves unused goes to its siblings before its cousins
reclaim_grace: 30s   # the notice that borrowed work gets before it is killed

# Roles form a tree by their paths. A job that names no role runs in "*".
roles:
  eng:       {weight: 3}
  eng/ads:   {weight: 2}
  eng/build: {weight: 1}
  sales:     {weight: 1}

# A guarantee is kept free while its role is idle, so these would leave a small machine nothing:
#
#   eng:       {weight: 3, guarantee: {cpus: 90}}
#   eng/ads:   {weight: 2, guarantee: {cpus: 50}, limit: {cpus: 80, mem: 512GiB}}
#   eng/build: {guarantee: {cpus: 10}, burst: revocable}
#   sales:     {guarantee: {cpus: 10}, bookable: true}

# Who may use which roles. `up` writes each one's token to ~/.prorata/tokens/.
# principals:
#   ads-team: {roles: [eng/ads]}
#   platform: {operator: true}

# To let other machines in:
# bind: 0.0.0.0
# tls: {cert: master.pem, key: master.key, ca: ca.pem}

# To go on scheduling when a master's machine is lost:
# store: postgresql://prorata@db.example.com/prorata?passfile=/etc/prorata/pgpass
# masters: [node1, node2]

# What each agent offers, where that is not all that its node has.
# agent:
#   resources: {cpus: 30, mem: 120GiB}

# Resources that belong to no one node.
# providers:
#   - {name: solver, type: pool, scope: external, resources: {solver_seats: 2}}
#   - {name: scratch, type: directory, scope: external, path: /mnt/scratch, capacity: 500GiB}
