# The replies of the scripted model in ../clinic.yaml, in order. A script does not read what the tools return:
# on a second run the datastore refuses the slot, and the answer stays the same.
replies:
  - calls:
      - {tool: describe_datastore, arguments: {}}
  - calls:
      - tool: insert_record
        arguments: {collection: bookings, record: {slot: "2027-01-05T10:00:00+05:30", patient_name: Asha Rao}}
  - text: I have asked for Tuesday 5 January at 10:00. `abide records clinic bookings` shows what is booked.
