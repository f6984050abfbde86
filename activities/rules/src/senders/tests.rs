use super::*;

const OLD_NUMBER: &str = "+919800000001";
const NEW_NUMBER: &str = "+919800000002";

fn day(number: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * number)
}

fn addresses(given: &[&str]) -> Addresses {
    let find = |is_number: bool| given.iter().find(|it| is_phone_number(it) == is_number).map(|it| it.to_string());
    Addresses { user_id: find(false), phone_number: find(true) }
}

fn contact(given: &[&str], on_day: i64) -> Contact {
    Contact { account: "1".into(), addresses: addresses(given), at: day(on_day) }
}

fn change(previous: &[&str], current: &[&str], on_day: i64) -> AddressChange {
    AddressChange { previous: addresses(previous), current: contact(current, on_day) }
}

fn name(directory: &mut SenderDirectory, given: &[&str], on_day: i64) -> String {
    directory.identify(&contact(given, on_day)).unwrap()
}

/// Something was stored under each address on day 0, before user ids were kept.
fn with_stored_data(given: &[&str]) -> SenderDirectory {
    let known = given.iter().map(|address| (address.to_string(), KnownAddress::in_use_by(address, day(0))));
    SenderDirectory { addresses: known.collect() }
}

#[test]
fn the_next_owner_of_a_number_is_another_sender() {
    let mut directory = SenderDirectory::default();
    assert_eq!(name(&mut directory, &["IN.asha", OLD_NUMBER], 0), OLD_NUMBER);
    assert_eq!(name(&mut directory, &["IN.bala", OLD_NUMBER], 1), "IN.bala");
    assert_eq!(directory.addresses_of("IN.bala"), ["IN.bala"]);
    assert!(directory.is_former(OLD_NUMBER));
    assert_eq!(name(&mut directory, &["IN.asha"], 400), OLD_NUMBER);
}

#[test]
fn a_sender_keeps_their_name_when_they_hide_or_show_their_number() {
    let mut directory = SenderDirectory::default();
    assert_eq!(name(&mut directory, &["IN.asha"], 0), "IN.asha");
    assert_eq!(name(&mut directory, &["IN.asha", OLD_NUMBER], 1), "IN.asha");
    assert_eq!(directory.addresses_of("IN.asha"), [OLD_NUMBER, "IN.asha"]);
}

#[test]
fn every_form_of_notice_is_followed_in_any_order_and_any_number_of_times() {
    let by_number = change(&[OLD_NUMBER], &["IN.new", NEW_NUMBER], 10);
    let by_user_id = change(&["IN.old"], &["IN.new", NEW_NUMBER], 10);
    let by_both = change(&["IN.old", OLD_NUMBER], &["IN.new", NEW_NUMBER], 10);
    let orders = [vec![&by_both], vec![&by_number], vec![&by_number, &by_user_id], vec![&by_user_id, &by_number]];
    for (index, notices) in orders.iter().enumerate() {
        for has_written_since_the_upgrade in [false, true] {
            for is_message_first in [false, true] {
                let mut directory = with_stored_data(&[OLD_NUMBER]);
                if has_written_since_the_upgrade {
                    name(&mut directory, &["IN.old", OLD_NUMBER], 1);
                }
                if is_message_first {
                    name(&mut directory, &["IN.new", NEW_NUMBER], 11);
                }
                for notice in notices.iter().chain(notices) {
                    directory.follow(notice);
                }
                let case = format!("{index} {has_written_since_the_upgrade} {is_message_first}");
                assert_eq!(directory.successor_of(OLD_NUMBER), Some("IN.new"), "{case}");
                assert_eq!(name(&mut directory, &["IN.new", NEW_NUMBER], 12), OLD_NUMBER, "{case}");
                assert_eq!(directory.sender_of(NEW_NUMBER).unwrap(), OLD_NUMBER, "{case}");
                assert_eq!(name(&mut directory, &["IN.bala", OLD_NUMBER], 12), "IN.bala", "{case}");
            }
        }
    }
}

#[test]
fn a_late_message_or_notice_does_not_bring_a_former_address_back() {
    let mut directory = SenderDirectory::default();
    name(&mut directory, &["IN.first", OLD_NUMBER], 0);
    let first_change = change(&["IN.first"], &["IN.second"], 2);
    directory.follow(&first_change);
    directory.follow(&change(&["IN.second"], &["IN.third"], 3));
    directory.follow(&first_change);
    assert_eq!(name(&mut directory, &["IN.first", OLD_NUMBER], 1), OLD_NUMBER);
    assert!([OLD_NUMBER, "IN.first", "IN.second"].iter().all(|address| directory.is_former(address)));
    assert_eq!(directory.successor_of("IN.first"), Some("IN.third"));
}

#[test]
fn stored_data_goes_to_a_user_id_only_while_the_number_cannot_have_been_recycled() {
    assert_eq!(name(&mut with_stored_data(&[OLD_NUMBER]), &["IN.asha", OLD_NUMBER], 44), OLD_NUMBER);

    let mut directory = with_stored_data(&[OLD_NUMBER]);
    for on_day in [45, 46] {
        assert_eq!(name(&mut directory, &["IN.asha", OLD_NUMBER], on_day), "IN.asha");
        assert_eq!(directory.addresses_of("IN.asha"), ["IN.asha"]);
    }
    directory.confirm(OLD_NUMBER, "IN.asha", &contact(&["IN.asha", OLD_NUMBER], 47));
    assert_eq!(name(&mut directory, &["IN.asha", OLD_NUMBER], 47), OLD_NUMBER);

    let mut directory = with_stored_data(&[OLD_NUMBER]);
    directory.follow(&change(&[OLD_NUMBER], &["IN.bala", NEW_NUMBER], 45));
    assert_eq!(name(&mut directory, &["IN.bala", NEW_NUMBER], 45), "IN.bala");
}

#[test]
fn a_sender_who_moves_to_a_number_does_not_get_what_is_stored_under_it() {
    let mut directory = with_stored_data(&[OLD_NUMBER, NEW_NUMBER]);
    directory.follow(&change(&["IN.old", OLD_NUMBER], &["IN.new", NEW_NUMBER], 1));
    assert_eq!(name(&mut directory, &["IN.new", NEW_NUMBER], 2), OLD_NUMBER);
    assert_eq!(directory.sender_of(NEW_NUMBER).unwrap(), NEW_NUMBER);
}

#[test]
fn data_stored_under_both_a_number_and_a_user_id_goes_to_one_sender() {
    let mut directory = with_stored_data(&[OLD_NUMBER, "IN.asha"]);
    let sender = name(&mut directory, &["IN.asha", OLD_NUMBER], 1);
    assert_eq!(directory.addresses_of(&sender), [OLD_NUMBER, "IN.asha"]);
}

#[test]
fn a_person_can_have_another_user_id_in_another_account() {
    let mut directory = SenderDirectory::default();
    name(&mut directory, &["IN.here", OLD_NUMBER], 0);
    let elsewhere = Contact { account: "2".into(), ..contact(&["IN.there", OLD_NUMBER], 1) };
    assert_eq!(directory.identify(&elsewhere).unwrap(), OLD_NUMBER);
    assert!(!directory.is_former("IN.here"));
}

#[test]
fn without_user_ids_each_owner_of_a_number_is_another_sender() {
    let mut directory = SenderDirectory::default();
    assert_eq!(name(&mut directory, &[OLD_NUMBER], 0), OLD_NUMBER);
    directory.follow(&change(&[OLD_NUMBER], &[NEW_NUMBER], 1));
    assert_eq!(name(&mut directory, &[NEW_NUMBER], 2), OLD_NUMBER);

    let second_owner = name(&mut directory, &[OLD_NUMBER], 2);
    assert_ne!(second_owner, OLD_NUMBER);
    assert_eq!(name(&mut directory, &[OLD_NUMBER], 3), second_owner);
    directory.follow(&change(&[OLD_NUMBER], &["+919800000003"], 4));
    let third_owner = name(&mut directory, &[OLD_NUMBER], 5);
    assert!(third_owner != OLD_NUMBER && third_owner != second_owner);
}
