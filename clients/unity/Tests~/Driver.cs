// Plays the conformance suite's steps, which it reads as lines. See clients/conformance/README.md.
using System;
using System.Collections.Generic;
using System.Globalization;
using System.IO;
using System.Linq;
using System.Text;
using System.Threading;
using Peerloom;
using Peerloom.Streams;

static class Driver
{
    const uint TimeoutMs = 120000;

    static readonly string[] Results = { "ok", "dropped", "pending", "not_found" };
    static readonly string[] Reasons =
        { "no_consent", "spool_full", "disk_full", "read_only", "home_in_use", "idle_repeat" };
    static readonly Dictionary<string, Episode> episodes = new Dictionary<string, Episode>();
    static readonly Values values = new Values();
    static NodeOptions options;
    static Node node;
    static string text;

    static double Real(string word) => double.Parse(word, CultureInfo.InvariantCulture);

    static Values Read(string[] words, int at)
    {
        values.Clear();
        while (at < words.Length)
        {
            string name = words[at], kind = words[at + 1];
            var elements = words.Skip(at + 3).Take(int.Parse(words[at + 2])).ToArray();
            if (kind == "bool") values.Add(name, elements.Select(word => word == "1").ToArray());
            if (kind == "int64") values.Add(name, elements.Select(long.Parse).ToArray());
            if (kind == "float64") values.Add(name, elements.Select(Real).ToArray());
            if (kind == "text") values.Add(name, elements);
            at += 3 + elements.Length;
        }
        return values;
    }

    /// <summary>Through the generated struct, if the sample is one that the struct can hold.</summary>
    static Result Record(string[] words)
    {
        var episode = episodes[words[1]];
        string shape = string.Join(" ", words.Skip(2).Where((word, index) => index % 4 != 3));
        const string move = "turn int64 1 action int64 1";
        if (shape != move && shape != move + " reward float64 1") return episode.Record(Read(words, 2));
        var reward = shape == move ? null : (float?)Real(words[13]);
        return episode.Record(new MovesSample { Turn = int.Parse(words[5]), Action = byte.Parse(words[9]), Reward = reward });
    }

    static Result PlayWith(string name, string version)
    {
        var model = node.Follow(name, "pair", "scaled");
        var deadline = DateTime.UtcNow.AddMilliseconds(TimeoutMs);
        for (model.Poll(); model.Version != version; model.Poll())
        {
            if (DateTime.UtcNow > deadline) return Result.Pending;
            Thread.Sleep(10);
        }
        text = model.Path;
        model.Use(version);
        return Result.Ok;
    }

    static string Describe(Status status)
    {
        var dropped = Reasons.Select((reason, index) => "\"" + reason + "\": " + status.Dropped((DropReason)index));
        return "{\"samples\": " + status.Samples + ", \"sidecar_pid\": " + status.SidecarPid
            + ", \"dropped\": {" + string.Join(", ", dropped) + "}}";
    }

    static Result Step(string[] words)
    {
        switch (words[0])
        {
            case "consent": return node.SetConsent(words[1] == "1");
            case "record": return Record(words);
            case "batch": return episodes[words[1]].RecordBatch(Read(words, 3), int.Parse(words[2]));
            case "outcome": return episodes[words[1]].Outcome(Read(words, 2));
            case "bot": return episodes[words[1]].SetBot(words[2] == "1");
            case "end": return episodes[words[1]].End((Ending)int.Parse(words[2]), Read(words, 3));
            case "flush": return node.Flush(TimeoutMs);
            case "forget": return node.Forget(words.ElementAtOrDefault(2), uint.Parse(words[1]));
            case "model": return PlayWith(words[1], words.ElementAtOrDefault(2));
            case "remember":
                var player = words[3] == "" ? null : words[3];
                return node.Follow(words[1], "", "").Remember(Read(words, 4), int.Parse(words[2]), player, TimeoutMs);
            case "recall":
                var numbers = node.Follow(words[1], "", "").Recall(words[2], words.ElementAtOrDefault(3), TimeoutMs);
                text = "[" + string.Join(" ", numbers.Select(number => number.ToString(CultureInfo.InvariantCulture))) + "]";
                break;
            case "open":
                options.Consent = words[1] == "1";
                node = new Node(options);
                break;
            case "begin": episodes[words[1]] = node.Begin(words[2], words.ElementAtOrDefault(4), words[3] == "1"); break;
            case "code": text = node.ErasureCode(null, TimeoutMs); break;
            case "value":
                var culture = CultureInfo.InvariantCulture;
                if (words[2] == "text") text = node.Value(words[1], words[3]);
                else text = node.Value(words[1], double.Parse(words[3], culture)).ToString("R", culture);
                break;
            case "status": text = Describe(node.Status); break;
            case "close": node.Close(TimeoutMs); break;
            default: throw new ArgumentException(words[0]);
        }
        return Result.Ok;
    }

    static void Main(string[] arguments)
    {
        options = new NodeOptions { Network = arguments[0], Home = arguments[1], Build = arguments[2], Sidecar = arguments[3] };
        var input = new StreamReader(Console.OpenStandardInput(), new UTF8Encoding(false));
        var output = new StreamWriter(Console.OpenStandardOutput(), new UTF8Encoding(false)) { AutoFlush = true };
        for (string line; (line = input.ReadLine()) != null;)
        {
            string result;
            text = "";
            try
            {
                result = Results[(int)Step(line.Split('\t'))];
            }
            catch (PeerloomException error)
            {
                result = error.Failure == Failure.SystemError ? "failed" : "refused";
                text = error.Message.Replace('\n', ' ');
            }
            output.WriteLine((line == "flush" && result == "dropped" ? "withheld" : result) + "\t" + text);
        }
        node?.Close(0);
    }
}
