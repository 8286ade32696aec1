# What Prometheus scrapes, for example: [{targets: ["advisor:9464"]}]
[]
