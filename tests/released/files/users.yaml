interaction: [{name: user, class_name: tests.released.plugins.User, config: {size: 1}}]
