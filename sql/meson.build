fs = import('fs')

# `init --create-table` applies these, so each is also a string in the program.
embedded = configuration_data()
foreach name : ['outbox', 'outbox_by_day', 'outbox_functions', 'outbox_messages']
  text = fs.read(name + '.sql').replace('\\', '\\\\').replace('"', '\\"')
  embedded.set('SQL_' + name.to_upper(), '"' + text.replace('\r', '').replace('\n', '\\n') + '"')
endforeach
configure_file(output: 'embedded_sql.h', configuration: embedded)

install_data('inbox.sql', 'outbox.sql', 'outbox_by_day.sql', 'outbox_functions.sql',
  'outbox_messages.sql', install_dir: get_option('datadir') / 'walpost/sql')
