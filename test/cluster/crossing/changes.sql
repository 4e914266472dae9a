-- The application's definitions that stay. Steps add and remove those of Gauged and Draft.

SET ROLE shop;

-- With all of these defined, the other steps go on while types are required.
SELECT eventloom.define_event_type(t)
FROM unnest('{Placed, Paid, Asked, Answered, Wondered, Poison, Vetoed, Billed, Charged, Draft}'::text[]) t;
SELECT eventloom.define_event_type('Metered', '$.amount > 0');

-- Paid was once Charged, and before that Billed, which counted in cents.
CREATE FUNCTION from_cents(d jsonb) RETURNS jsonb IMMUTABLE
    RETURN d - 'cents' || jsonb_build_object('amount', (d ->> 'cents')::int / 100);
SELECT eventloom.create_upcaster('Billed', 'Charged', 'from_cents'), eventloom.create_upcaster('Charged', 'Paid');

CREATE FUNCTION revise(d jsonb) RETURNS jsonb IMMUTABLE RETURN d || '{"revised": true}';

RESET ROLE;
