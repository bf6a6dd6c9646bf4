"""What is known: schema, migrations, store, export and import."""
